//! Connection setup: passwords, ACL users, databases, Unix sockets and unsupported server roles.

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, Need, cases, servers::RedisServer, supervise::Port};
use leasehold_core::{Backend, ErrorKind::Config};
use leasehold_redis::RedisBackend;

use crate::support::{
    REDIS_DOCS, RawClient, build_exclusive_claim, build_key, connect_backend, expect_error,
    expect_held, expect_waiting, format_address, get_server, parse_acl_command, run_all_scripts,
    start_isolated_cluster_node,
};

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        password_is_validated_and_redacted: Need::OwnStore,
        documented_permissions_are_sufficient_and_checked_on_connect: Need::OwnStore,
        databases_have_independent_locks,
        from_client_uses_the_client_without_modifying_it,
        unix_socket_and_tcp_share_locks,
        replica_is_rejected_with_the_primary_address,
        cluster_node_is_rejected_with_the_cluster_scheme,
        config_and_script_commands_are_not_required,
        server_without_hello_is_rejected_with_the_password_redacted,
    ]
}

async fn password_is_validated_and_redacted(cx: Context) -> Result<()> {
    let server = get_server(&cx)?;
    let address = format_address(server);
    server
        .command(&["CONFIG", "SET", "requirepass", "hunter2/@"])
        .await?;
    let result = connect_backend(&format!("redis://{address}")).await;
    expect_error(result, Config, &[&address, "requires a password"])?;
    let result = connect_backend(&format!("redis://:hunter3@{address}")).await;
    let error = expect_error(
        result,
        Config,
        &[&address, "rejected the username or password"],
    )?;
    let backend = connect_backend(&format!("valkey://:hunter2%2F%40@{address}?grace=0")).await?;
    let debug_output = format!("{error:?} {backend:?} {:?}", backend.guarantees());
    ensure!(!debug_output.contains("hunter"), "{debug_output}");
    run_all_scripts(&backend).await
}

/// Runs the `ACL SETUSER` command from the docs, so that the docs stay consistent with the code.
async fn documented_permissions_are_sufficient_and_checked_on_connect(cx: Context) -> Result<()> {
    let acl_command = parse_acl_command(REDIS_DOCS, "locks")?;
    let server = get_server(&cx)?;
    let (admin, address) = (RawClient::connect(server).await?, format_address(server));
    let url = format!("redis://locks:PASSWORD@{address}/1?namespace=shop&grace=0");
    admin.run_command(&acl_command).await?;
    run_all_scripts(&connect_backend(&url).await?).await?;

    // `connect` does not check these rules. A missing one fails the first request that needs it.
    let unchecked_rules = ["+eval", "+scan"];
    for rule in acl_command[5..]
        .iter()
        .filter(|rule| !unchecked_rules.contains(rule))
    {
        let mut reduced_command = acl_command.clone();
        reduced_command.retain(|arg| arg != rule);
        reduced_command.insert(3, "reset");
        admin.run_command(&reduced_command).await?;
        let expected = rule.strip_prefix('+').unwrap_or("permission");
        let error = expect_error(
            connect_backend(&url).await,
            Config,
            &[&address, "ACL SETUSER"],
        )?;
        ensure!(
            error.message().to_lowercase().contains(expected),
            "without {rule}: {error}"
        );
    }
    Ok(())
}

async fn databases_have_independent_locks(cx: Context) -> Result<()> {
    let (address, namespace) = (format_address(get_server(&cx)?), &cx.settings().namespace);
    let build_url =
        |database| format!("redis://{address}/{database}?grace=0&namespace={namespace}");
    let acquire_in_database = |database| async move {
        let backend = connect_backend(&build_url(database)).await?;
        anyhow::Ok(backend.acquire(&build_exclusive_claim("x")?).await?)
    };
    expect_held(acquire_in_database(3).await?)?;
    expect_held(acquire_in_database(4).await?)?;
    expect_waiting(acquire_in_database(3).await?)?;
    expect_error(
        connect_backend(&build_url(99)).await,
        Config,
        &[&address, "database"],
    )
    .map(drop)
}

async fn from_client_uses_the_client_without_modifying_it(cx: Context) -> Result<()> {
    let cx = cx.with_long_ttl();
    let client = redis::Client::open(format!("redis://{}/5", format_address(get_server(&cx)?)))?;
    let backend = RedisBackend::from_client(&client, cx.settings()).await?;
    expect_held(backend.acquire(&build_exclusive_claim("x")?).await?)?;
    let (mut connection, lock_key) = (client.get_connection()?, build_key(&cx, ":x"));
    ensure!(
        redis::cmd("EXISTS")
            .arg(lock_key)
            .query::<bool>(&mut connection)?
    );
    let client_info: String = redis::cmd("CLIENT").arg("INFO").query(&mut connection)?;
    ensure!(client_info.contains("resp=2"), "{client_info}");
    Ok(())
}

async fn unix_socket_and_tcp_share_locks(_: Context) -> Result<()> {
    let server = RedisServer::start(&["--unixsocket", "redis.sock"]).await?;
    let socket_path = server.server().folder().path().join("redis.sock");
    let tcp_url = format!("redis://{}/2?grace=0", format_address(&server));
    let tcp_backend = connect_backend(&tcp_url).await?;
    expect_held(tcp_backend.acquire(&build_exclusive_claim("x")?).await?)?;
    for scheme in ["redis+unix", "valkey+unix", "unix"] {
        let unix_url = format!("{scheme}://{}?db=2&grace=0", socket_path.display());
        let unix_backend = connect_backend(&unix_url).await?;
        expect_waiting(unix_backend.acquire(&build_exclusive_claim("x")?).await?)?;
    }
    Ok(())
}

async fn replica_is_rejected_with_the_primary_address(_: Context) -> Result<()> {
    let primary_port = Port::reserve()?;
    let options = ["--replicaof", "127.0.0.1", &primary_port.to_string()];
    let replica = RedisServer::start(&options).await?;
    let result = connect_backend(&format!("redis://{}", format_address(&replica))).await;
    let primary_address = primary_port.address().to_string();
    expect_error(
        result,
        Config,
        &["a replica", &primary_address, "redis+sentinel://"],
    )
    .map(drop)
}

async fn cluster_node_is_rejected_with_the_cluster_scheme(_: Context) -> Result<()> {
    let (node, _bus_port) = start_isolated_cluster_node().await?;
    let address = format_address(&node);
    let result = connect_backend(&format!("redis://{address}")).await;
    expect_error(result, Config, &[&address, "redis+cluster://"]).map(drop)
}

async fn config_and_script_commands_are_not_required(_: Context) -> Result<()> {
    let disabled_commands = ["CONFIG", "SCRIPT", "CLIENT", "KEYS"];
    let options = disabled_commands.map(|command| ["--rename-command", command, ""]);
    let server = RedisServer::start(options.as_flattened()).await?;
    ensure!(server.command(&["CONFIG", "GET", "port"]).await.is_err());
    let url = format!("redis://{}?grace=0", format_address(&server));
    run_all_scripts(&connect_backend(&url).await?).await
}

/// Redis echoes the arguments of an unknown command in its error, and `HELLO` has the password.
async fn server_without_hello_is_rejected_with_the_password_redacted(_: Context) -> Result<()> {
    let server = RedisServer::start(&["--rename-command", "HELLO", ""]).await?;
    let result = connect_backend(&format!("redis://:hunter2@{}", format_address(&server))).await;
    let error = expect_error(result, Config, &["Redis 7"])?;
    ensure!(!format!("{error:?}").contains("hunter2"), "{error:?}");
    Ok(())
}
