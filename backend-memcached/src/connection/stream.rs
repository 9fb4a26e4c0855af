//! One TCP connection to the server.
//!
//! The `memcache` crate only encodes commands and parses responses. Its connections cannot send
//! `stats`, which must follow an `add` in the same write for an uncontended acquire to take one
//! round trip.

use std::{error::Error as StdError, io};

use leasehold_core::{Error, Result};
use memcache::exp::{MetaResponse, parse_meta_result};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
};

use super::{
    command::{Command, Response},
    stats::StatsTable,
};
use crate::{
    config::Endpoint,
    error::{build_unexpected_response_error, wrap_driver_error},
    layout::Marker,
};

/// The size limit, in bytes, of a response line or a `stats` response. Valid ones are far smaller.
const MAX_TEXT_LEN: usize = 1 << 20;

pub(crate) struct Connection {
    writer: OwnedWriteHalf,
    pub(crate) reader: ResponseReader,
}

impl Connection {
    pub(crate) async fn open(endpoint: &Endpoint) -> Result<Self> {
        let stream = (TcpStream::connect(&endpoint.address).await)
            .and_then(|stream| stream.set_nodelay(true).map(|()| stream))
            .map_err(|error| wrap_driver_error(endpoint, error))?;
        let (read_half, writer) = stream.into_split();
        let reader = ResponseReader {
            endpoint: endpoint.clone(),
            stream: BufReader::new(read_half),
            last_line: Vec::new(),
        };
        Ok(Self { writer, reader })
    }

    /// Returns false if the server has closed the connection or has sent unsolicited data.
    pub(crate) fn is_reusable(&self) -> bool {
        let stream = &self.reader.stream;
        let would_block = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        stream.buffer().is_empty() && stream.get_ref().try_read(&mut [0]).is_err_and(would_block)
    }

    /// Writes `command` in the classic text protocol, followed by CRLF.
    pub(crate) async fn write_command(&mut self, command: &str) -> Result<()> {
        let request = format!("{command}\r\n");
        let result = self.writer.write_all(request.as_bytes()).await;
        result.map_err(|error| self.reader.build_error(error))
    }

    /// Sends `commands` followed by `stats_commands` in one write, and reads their responses.
    pub(crate) async fn send_batch(
        &mut self,
        commands: &[Command],
        stats_commands: &[&str],
    ) -> Result<(Vec<Response>, Vec<StatsTable>)> {
        let Self { writer, reader } = self;
        let mut request = Vec::with_capacity(256 * commands.len());
        for command in commands {
            (command.encode_into(&mut request)).map_err(|error| reader.build_error(error))?;
        }
        for command in stats_commands {
            request.extend(command.bytes().chain(*b"\r\n"));
        }
        // Writing and reading are concurrent, because the server stops reading requests while its
        // send buffer is full.
        let write_request = async {
            // If the write fails, the read fails too, and may receive the server's error message.
            let _ = writer.write_all(&request).await;
            Ok(())
        };
        let read_responses = async {
            let (mut responses, mut tables) = (Vec::with_capacity(commands.len()), Vec::new());
            for _ in commands {
                responses.push(reader.read_meta_response().await?);
            }
            for _ in stats_commands {
                tables.push(reader.read_stats().await?);
            }
            Ok((responses, tables))
        };
        tokio::try_join!(biased; write_request, read_responses).map(|((), output)| output)
    }

    /// Stores `marker` with `cas` if `expected_cas` is given, and otherwise with `add`.
    ///
    /// A conflict with another client is not an error, because the caller reads the marker again.
    pub(crate) async fn store_marker(
        &mut self,
        key: &str,
        marker: Marker,
        expected_cas: Option<u64>,
    ) -> Result<()> {
        let value = marker.encode();
        let command = match expected_cas {
            Some(cas) => format!("cas {key} 0 0 {} {cas}\r\n{value}", value.len()),
            None => format!("add {key} 0 0 {}\r\n{value}", value.len()),
        };
        self.write_command(&command).await?;
        match self.reader.read_line().await? {
            b"STORED" | b"NOT_STORED" | b"EXISTS" | b"NOT_FOUND" => Ok(()),
            _ => Err(self.reader.build_last_line_error()),
        }
    }
}

/// The read half of a [`Connection`].
pub(crate) struct ResponseReader {
    endpoint: Endpoint,
    stream: BufReader<OwnedReadHalf>,
    last_line: Vec<u8>,
}

impl ResponseReader {
    /// Reads the response to a `stats` command.
    pub(crate) async fn read_stats(&mut self) -> Result<StatsTable> {
        let mut text = Vec::with_capacity(4096);
        loop {
            let line = self.read_line().await?;
            match line.strip_prefix(b"STAT ") {
                Some(stat) if text.len() < MAX_TEXT_LEN => {
                    text.extend_from_slice(stat);
                    text.push(b'\n');
                }
                None if line == b"END" => {
                    return Ok(StatsTable(String::from_utf8_lossy(&text).into()));
                }
                _ => return Err(self.build_last_line_error()),
            }
        }
    }

    /// Reads the response to `gets`, and returns the value and its CAS id.
    pub(crate) async fn read_item(&mut self) -> Result<Option<(Vec<u8>, u64)>> {
        let line = String::from_utf8_lossy(self.read_line().await?);
        let (value_len, cas) = match line.split(' ').collect::<Vec<_>>()[..] {
            ["END"] => return Ok(None),
            ["VALUE", _, _, value_len, cas] => value_len.parse().ok().zip(cas.parse().ok()),
            _ => None,
        }
        .ok_or_else(|| self.build_last_line_error())?;
        let value = self.read_value(value_len).await?;
        let _end_line = self.read_line().await?;
        Ok(Some((value, cas)))
    }

    async fn read_meta_response(&mut self) -> Result<Response> {
        let line = self.read_line().await?;
        let value_len = line.strip_prefix(b"VA ").and_then(|fields| {
            let digits = fields.split(|&byte| byte == b' ').next()?;
            str::from_utf8(digits).ok()?.parse().ok()
        });
        let mut response = (MetaResponse::parse_header(line).and_then(parse_meta_result))
            .map_err(|error| self.build_error(error))?;
        if let Some(value_len) = value_len {
            response.value = Some(self.read_value(value_len).await?);
        }
        Ok(response)
    }

    async fn read_value(&mut self, value_len: u64) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        let mut stream = (&mut self.stream).take(value_len);
        let result = stream.read_to_end(&mut value).await;
        result.map_err(|error| self.build_error(error))?;
        match self.read_line().await? {
            b"" => Ok(value),
            _ => Err(self.build_error(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("a value exceeds its declared length of {value_len} bytes"),
            ))),
        }
    }

    async fn read_line(&mut self) -> Result<&[u8]> {
        self.last_line.clear();
        let mut stream = (&mut self.stream).take(MAX_TEXT_LEN as u64);
        let result = stream.read_until(b'\n', &mut self.last_line).await;
        result.map_err(|error| self.build_error(error))?;
        if !self.last_line.ends_with(b"\n") {
            return Err(self.build_error(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the server closed the connection",
            )));
        }
        Ok(self.last_line.trim_ascii_end())
    }

    fn build_error(&self, source: impl StdError + Send + Sync + 'static) -> Error {
        wrap_driver_error(&self.endpoint, source)
    }

    fn build_last_line_error(&self) -> Error {
        build_unexpected_response_error(&self.endpoint, &self.last_line)
    }
}
