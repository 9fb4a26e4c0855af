//! PostgreSQL, with direct connections or behind PgBouncer.

use anyhow::Result;
use async_trait::async_trait;

use super::server::{ClientConfig, SUPPORTED_FAULTS, SqlServer};
use crate::{
    store::{Fault, Store, Topology},
    supervise::{Certificates, Folder, Port, Program, Server, Signal},
};

const fn define_program(names: &'static [&'static str]) -> Program {
    Program {
        names,
        package: "postgresql",
        folders: &["/usr/lib/postgresql/*/bin"],
    }
}

const INITDB: Program = define_program(&["initdb"]);
const POSTGRES: Program = define_program(&["postgres"]);
const PGBOUNCER: Program = Program {
    names: &["pgbouncer"],
    package: "pgbouncer",
    folders: &["/usr/sbin"],
};

const CLIENT_CONFIG: ClientConfig = ClientConfig {
    url_parts: ["postgres://postgres@", "/postgres?sslmode=disable"],
    client: define_program(&["psql"]),
    client_args: &[
        "-XqAt",
        "host=127.0.0.1 user=postgres dbname=postgres sslmode=disable gssencmode=disable",
        "-p",
    ],
    execute_flag: "-c",
};

/// The contents of `pg_hba.conf`. Every user except the administrator needs a password.
const HBA_CONFIG: &str = "host all postgres 127.0.0.1/32 trust
host all all 127.0.0.1/32 scram-sha-256
";

/// One PostgreSQL server. Its store is an [`SqlServer`].
#[derive(Clone, Copy, Debug)]
pub struct Postgres;

/// PostgreSQL behind PgBouncer in transaction mode. Its store is an [`SqlServer`].
#[derive(Clone, Copy, Debug)]
pub struct PgBouncer;

#[async_trait]
impl Topology for Postgres {
    fn name(&self) -> String {
        "postgres".to_owned()
    }

    fn programs(&self) -> Vec<Program> {
        vec![INITDB, POSTGRES, CLIENT_CONFIG.client]
    }

    fn faults(&self) -> Vec<Fault> {
        SUPPORTED_FAULTS.into()
    }

    async fn start(&self) -> Result<Box<dyn Store>> {
        let store = initialize_database().await?;
        store.start().await?;
        Ok(Box::new(store))
    }
}

#[async_trait]
impl Topology for PgBouncer {
    fn name(&self) -> String {
        "pgbouncer".to_owned()
    }

    fn programs(&self) -> Vec<Program> {
        [Postgres.programs(), vec![PGBOUNCER]].concat()
    }

    fn faults(&self) -> Vec<Fault> {
        SUPPORTED_FAULTS.into()
    }

    async fn start(&self) -> Result<Box<dyn Store>> {
        let mut store = initialize_database().await?;
        store.pooler = Some(configure_pooler(store.server.address().port())?);
        store.start().await?;
        Ok(Box::new(store))
    }
}

async fn initialize_database() -> Result<SqlServer> {
    let (directory, port) = (Folder::unprivileged()?, Port::reserve()?);
    let initdb_args = [
        "data",
        "-Upostgres",
        "-Atrust",
        "-EUTF8",
        "--locale=C",
        "--no-sync",
    ];
    directory.run(&INITDB, &initdb_args).await?;
    directory.write("data/pg_hba.conf", HBA_CONFIG)?;
    let certificates = Certificates::issue(&directory)?;
    let args = [
        "-Ddata",
        &format!("--port={port}"),
        "--listen_addresses=127.0.0.1",
        "--unix_socket_directories=",
        "--max_connections=2000",
        // mmap uses the data directory, so that a killed server leaks no segment in /dev/shm.
        "--dynamic_shared_memory_type=mmap",
        "--ssl=on",
        &format!("--ssl_cert_file={}", certificates.server_cert.display()),
        &format!("--ssl_key_file={}", certificates.server_key.display()),
    ];
    Ok(SqlServer {
        pooler: None,
        server: Server::new(POSTGRES, args, directory, port).with_shutdown_signal(Signal::QUIT),
        client_config: &CLIENT_CONFIG,
        certificates,
    })
}

/// Configures PgBouncer with round-robin server connections, so that a dependency on session state
/// fails quickly.
fn configure_pooler(server_port: u16) -> Result<Server> {
    let (directory, port) = (Folder::unprivileged()?, Port::reserve()?);
    directory.write("users.txt", "\"postgres\" \"\"\n")?;
    let config = format!(
        "[databases]
postgres = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = users.txt
pool_mode = transaction
server_round_robin = 1
server_tls_sslmode = disable
max_client_conn = 2000
log_connections = 0
log_disconnections = 0
"
    );
    let config = directory.write("pgbouncer.ini", config)?;
    Ok(Server::new(PGBOUNCER, [config], directory, port))
}
