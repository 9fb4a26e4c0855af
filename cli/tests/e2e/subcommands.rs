//! Tests of the `status`, `list`, `break`, `check` and `completions` subcommands.

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, cases};
use serde_json::json;

use crate::shell::Shell;

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        status_shows_holders_and_waiters,
        list_sorts_names_and_filters_by_prefix,
        control_characters_in_stored_text_are_escaped,
        check_reports_unsafe_setting_and_fix,
        bash_completion_expands_an_option,
    ]
}

async fn status_shows_holders_and_waiters(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    assert_eq!(
        shell.expect_success("leasehold status job").await?,
        "\"job\" is free\n"
    );
    assert_eq!(
        shell.expect_success("leasehold break job").await?,
        "\"job\" has no holders\n"
    );
    let holder = shell.spawn_script(
        "exec leasehold run --label first job -- sh -c 'echo $LEASEHOLD_TOKEN > token; block a'",
    )?;
    let token = shell.wait_for_file("token").await?;
    let _waiter = shell.spawn_script("exec leasehold run -s --label second job -- true")?;
    shell.wait_for_waiters("job", 1).await?;

    let status = shell.capture_json("leasehold status job --json").await?;
    let (holder_json, waiter_json) = (&status["holders"][0], &status["waiters"][0]);
    assert_eq!(holder_json["token"], json!(token));
    assert_eq!(holder_json["pid"], holder.pid().as_raw());
    assert_eq!(
        (&holder_json["mode"], &waiter_json["mode"]),
        (&json!("exclusive"), &json!("shared"))
    );
    ensure!(
        matches!(holder_json["time_left_ms"].as_u64(), Some(1..=40_002)),
        "time_left_ms is outside the ttl: {status}"
    );

    let table = shell.expect_success("leasehold status job").await?;
    let rows = Vec::from_iter(
        table
            .lines()
            .map(|row| Vec::from_iter(row.split_whitespace())),
    );
    assert_eq!(rows[1][..3], ["job", "holding", "exclusive"]);
    assert_eq!((rows[1][5], rows[1][7]), (&*token, "first"));
    assert_eq!(rows[2][..3], ["job", "waiting", "shared"]);
    Ok(())
}

async fn list_sorts_names_and_filters_by_prefix(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    assert_eq!(
        shell.capture_json("leasehold list --json").await?,
        json!([])
    );
    shell
        .expect_success(
            "for name in a/2 b a/3 a/1; do leasehold run --min-hold 1h $name -- true; done",
        )
        .await?;
    let list_names = async |prefix| {
        shell
            .expect_success(&format!("leasehold list {prefix} | cut -d' ' -f1 | xargs"))
            .await
    };
    assert_eq!(list_names("").await?, "NAME a/1 a/2 a/3 b\n");
    assert_eq!(list_names("a/").await?, "NAME a/1 a/2 a/3\n");
    Ok(())
}

async fn control_characters_in_stored_text_are_escaped(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let text = "it's é\u{1b}[2J\u{9b}\n\tx";
    shell.write_file("text", text)?;
    shell
        .expect_success(r#"t=$(cat text); leasehold run --min-hold 1h --label "$t" "$t" -- true"#)
        .await?;
    let locks = shell.capture_json("leasehold list --json").await?;
    assert_eq!(locks[0]["name"], text);
    assert_eq!(locks[0]["holders"][0]["label"], text);
    for arguments in [
        r#"list"#,
        r#"status "$t""#,
        r#"run -n "$t" -- true"#,
        r#"break "$t""#,
    ] {
        let output = shell
            .expect_success(&format!("t=$(cat text); leasehold {arguments} 2>&1 | cat"))
            .await?;
        assert_eq!(
            output.matches(r"it's é\u{1b}[2J\u{9b}\n\tx").count(),
            2,
            "expected the escaped name and label in: {output}"
        );
    }
    let json = shell
        .expect_success(r#"leasehold status --json "$(cat text)""#)
        .await?;
    ensure!(
        !json.contains(['\u{1b}', '\u{9b}']),
        "the JSON contains a control character: {json:?}"
    );
    Ok(())
}

async fn check_reports_unsafe_setting_and_fix(cx: Context) -> Result<()> {
    let shell = Shell::new(&cx)?;
    let report = shell
        .expect_success(r#"leasehold check --url "$LEASEHOLD_URL&evictable=true""#)
        .await?;
    for expected in [
        "Redis at",
        "lock and release",
        "evictable=true",
        "noeviction",
        "off: a restart",
    ] {
        ensure!(
            report.contains(expected),
            "expected {expected:?} in the report: {report}"
        );
    }
    assert_eq!(
        shell.capture_json("leasehold list --json").await?,
        json!([])
    );
    Ok(())
}

async fn bash_completion_expands_an_option(cx: Context) -> Result<()> {
    let script = r#"env -u LEASEHOLD_URL bash -c 'source <(leasehold completions bash)
        COMP_WORDS=(leasehold run --mi) COMP_CWORD=2; _leasehold leasehold --mi run
        echo ${COMPREPLY[@]}'"#;
    assert_eq!(
        Shell::new(&cx)?.expect_success(script).await?,
        "--min-hold\n"
    );
    Ok(())
}
