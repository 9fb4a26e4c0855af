//! No process or directory that a test creates outlives the test.

use std::{
    collections::HashSet,
    env, fs,
    io::{BufRead, BufReader},
    net::UdpSocket,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context, Result, ensure};
use leasehold_conformance::{
    Suite,
    supervise::{Folder, Port, Program, Server},
    wait_until,
};

use crate::support::register_tests;

const CHILD_ENV_VAR: &str = "LEASEHOLD_SUPERVISE_CHILD";

const SHELL: Program = Program {
    names: &["sh"],
    package: "dash",
    folders: &[],
};

pub(crate) fn add_tests(suite: Suite) -> Suite {
    register_tests!(
        suite,
        killed_test_leaks_no_frozen_server_or_directory,
        panicking_test_leaks_no_server_or_directory,
        freeze_suspends_a_child_in_another_session,
        server_that_exits_fails_with_its_log,
        unprivileged_directory_never_runs_commands_as_root,
        ports_are_reserved_until_dropped,
    )
}

/// Starts a server whose child leaves the process group, as PostgreSQL's children do. Returns the
/// server and both pids.
async fn start_process_tree() -> Result<(Server, Vec<String>)> {
    let script = r#"setsid sh -c 'echo $PPID $$; exec sleep 300' & wait"#;
    let server = Server::new(SHELL, ["-c", script], Folder::new()?, Port::reserve()?);
    server.spawn()?;
    let read_pids = || async {
        let log = server.log();
        ensure!(log.ends_with('\n'));
        Ok(log.split_whitespace().map(str::to_owned).collect())
    };
    let pids = server
        .wait_until("the server to print its pids", read_pids)
        .await?;
    Ok((server, pids))
}

/// Returns the `ps` state codes of the processes in `pids` that have not exited.
fn read_states(pids: &[String]) -> String {
    let read_state = |pid| {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.chars().next()
    };
    pids.iter()
        .filter_map(read_state)
        .filter(|&state| state != 'Z')
        .collect()
}

async fn wait_for_cleanup(directory: &Path, pids: &[String]) -> Result<()> {
    wait_until("the watchdog cleanup", || async {
        ensure!(
            read_states(pids).is_empty(),
            "processes {pids:?} still have the states {}",
            read_states(pids)
        );
        ensure!(!directory.exists(), "{} still exists", directory.display());
        Ok(())
    })
    .await
}

/// In the child process, freezes a server, prints its directory and pids, and blocks until killed.
pub(crate) fn run_child_process_if_requested() -> Result<()> {
    if env::var_os(CHILD_ENV_VAR).is_some() {
        let (server, pids) = tokio::runtime::Runtime::new()?.block_on(start_process_tree())?;
        server.freeze()?;
        println!("{}\n{}", server.folder().path().display(), pids.join("\n"));
        std::io::stdin().read_line(&mut String::new())?;
        anyhow::bail!("stdin closed before this process was killed");
    }
    Ok(())
}

async fn killed_test_leaks_no_frozen_server_or_directory() -> Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command
        .env(CHILD_ENV_VAR, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut test_process = command.spawn()?;
    let output = BufReader::new(
        test_process
            .stdout
            .take()
            .context("the child's stdout is not piped")?,
    );
    let lines = output.lines().take(3).collect::<Result<Vec<_>, _>>()?;
    let (directory, pids) = (PathBuf::from(&lines[0]), &lines[1..]);
    assert_eq!(read_states(pids), "TT");
    assert!(directory.exists());
    test_process.kill()?;
    test_process.wait()?;
    wait_for_cleanup(&directory, pids).await
}

async fn panicking_test_leaks_no_server_or_directory() -> Result<()> {
    let (server, pids) = start_process_tree().await?;
    let directory = server.folder().path().to_owned();
    let test_thread = thread::spawn(move || {
        let _server = server;
        std::panic::resume_unwind(Box::new("a failed assertion"))
    });
    assert!(test_thread.join().is_err());
    assert_eq!(read_states(&pids), "");
    assert!(!directory.exists());
    Ok(())
}

async fn freeze_suspends_a_child_in_another_session() -> Result<()> {
    let (server, pids) = start_process_tree().await?;
    server.freeze()?;
    assert_eq!(read_states(&pids), "TT");
    server.thaw()?;
    assert!(read_states(&pids).len() == 2 && !read_states(&pids).contains('T'));
    server.kill()?;
    assert_eq!(read_states(&pids), "");
    assert!(!server.is_running());
    Ok(())
}

async fn server_that_exits_fails_with_its_log() -> Result<()> {
    let args = ["-c", "echo unknown option >&2"];
    let server = Server::new(SHELL, args, Folder::new()?, Port::reserve()?);
    let error = server
        .start()
        .await
        .err()
        .context("expected the server to fail at startup")?
        .to_string();
    assert!(
        error.contains("exited") && error.contains("unknown option"),
        "{error}"
    );
    Ok(())
}

async fn unprivileged_directory_never_runs_commands_as_root() -> Result<()> {
    let directory = Folder::unprivileged()?;
    directory.write("existing", "")?;
    directory
        .run(&SHELL, &["-c", "touch created existing && id -u"])
        .await?;
    assert_ne!(directory.log().trim().parse::<u32>()?, 0);
    assert!(directory.run(&SHELL, &["-c", "exit 3"]).await.is_err());
    Ok(())
}

async fn ports_are_reserved_until_dropped() -> Result<()> {
    // Without reservations, 500 random ports would almost certainly include a duplicate.
    let ports = (0..500)
        .map(|_| Port::reserve())
        .collect::<Result<Vec<_>>>()?;
    assert_eq!(
        ports.iter().map(Port::number).collect::<HashSet<_>>().len(),
        500
    );
    let address = ports[0].address();
    assert!(UdpSocket::bind(address).is_err());
    drop(ports);
    wait_until("the port to be free", || async {
        Ok(UdpSocket::bind(address).map(drop)?)
    })
    .await
}
