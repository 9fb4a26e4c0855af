//! Writes to stdout and stderr, with control characters in stored text escaped or removed.

use std::{
    fmt::{self, Write as _},
    io::{self, Write as _},
};

use serde::Serialize;
use tabwriter::TabWriter;

use crate::{failure::Failure, format::escape_unprintable, terminal::with_sigttou_blocked};

/// Prints `message` to stderr as one line. Write errors are ignored, so that they cannot interrupt
/// a hold.
pub(crate) fn print_diagnostic(message: impl fmt::Display) {
    let message = message.to_string().replace(char::is_control, " ");
    let line = format!("leasehold: {message}\n");
    let _ = with_sigttou_blocked(|| io::stderr().write_all(line.as_bytes()));
}

/// Writes `bytes` to stdout. A broken pipe is not an error, because a reader such as `head` may
/// exit early.
pub(crate) fn write_stdout(bytes: &[u8]) -> Result<(), Failure> {
    match io::stdout().write_all(bytes) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<(), Failure> {
    let json = serde_json::to_string_pretty(value).map_err(io::Error::from)?;
    let mut text = String::with_capacity(json.len() + 1);
    for character in json.chars().chain(['\n']) {
        // JSON allows DEL and the C1 controls unescaped, but some terminals interpret them.
        if ('\u{7f}'..='\u{9f}').contains(&character) {
            let _ = write!(text, "\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    write_stdout(text.as_bytes())
}

/// Prints `rows` in aligned columns, with each field passed through [`escape_unprintable`].
pub(crate) fn print_table<const N: usize>(
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<(), Failure> {
    let mut buffer = Vec::new();
    let mut writer = TabWriter::new(&mut buffer);
    for row in rows {
        let fields = row.map(|field| escape_unprintable(&field));
        writeln!(writer, "{}", fields.join("\t"))?;
    }
    writer.flush()?;
    write_stdout(&buffer)
}
