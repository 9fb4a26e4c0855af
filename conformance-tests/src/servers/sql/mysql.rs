//! MariaDB or Oracle's MySQL, whichever is found first.

use anyhow::Result;
use async_trait::async_trait;

use super::{
    client::capture_stdout,
    server::{ClientConfig, SUPPORTED_FAULTS, SqlServer},
};
use crate::{
    store::{Fault, Store, Topology},
    supervise::{Certificates, Folder, Port, Program, Server},
};

const fn define_program(names: &'static [&'static str]) -> Program {
    Program {
        names,
        package: "mariadb-server",
        folders: &["/usr/sbin"],
    }
}

const MYSQLD: Program = define_program(&["mariadbd", "mysqld"]);
const INSTALL_MARIADB: Program = define_program(&["mariadb-install-db"]);

const CLIENT_CONFIG: ClientConfig = ClientConfig {
    url_parts: ["mysql://root@", "/shop?ssl-mode=disabled"],
    client: define_program(&["mariadb", "mysql"]),
    client_args: &[
        "--no-defaults",
        "-NB",
        "-uroot",
        "-h127.0.0.1",
        "-Dshop",
        "-P",
    ],
    execute_flag: "-e",
};

/// One MariaDB or MySQL server. Its store is an [`SqlServer`].
#[derive(Clone, Copy, Debug)]
pub struct MySql;

#[async_trait]
impl Topology for MySql {
    fn name(&self) -> String {
        "mysql".to_owned()
    }

    fn programs(&self) -> Vec<Program> {
        vec![MYSQLD, CLIENT_CONFIG.client]
    }

    fn faults(&self) -> Vec<Fault> {
        SUPPORTED_FAULTS.into()
    }

    async fn start(&self) -> Result<Box<dyn Store>> {
        let (directory, port) = (Folder::unprivileged()?, Port::reserve()?);
        let base_path = directory.path().display().to_string();
        // Each server needs its own tmpdir, because at startup it deletes all temporary tables
        // there.
        let (data_dir_arg, tmp_dir_arg) = (
            format!("--datadir={base_path}/data"),
            format!("--tmpdir={base_path}"),
        );
        let mut args = vec!["--no-defaults", &data_dir_arg, &tmp_dir_arg];
        if capture_stdout(&MYSQLD, &["--version"])
            .await?
            .contains("MariaDB")
        {
            let install_args = ["--auth-root-authentication-method=normal", "--skip-test-db"];
            (directory.run(&INSTALL_MARIADB, &[&args[..], &install_args].concat())).await?;
        } else {
            (directory.run(&MYSQLD, &[&args[..], &["--initialize-insecure"]].concat())).await?;
            // The X Protocol would listen on every network interface.
            args.push("--mysqlx=OFF");
        }
        let certificates = Certificates::issue(&directory)?;
        let init_file = directory.write("init.sql", "CREATE DATABASE IF NOT EXISTS shop;\n")?;
        let server_args = [
            "--bind-address=127.0.0.1".to_owned(),
            format!("--port={port}"),
            format!("--socket={base_path}/socket"),
            format!("--init-file={}", init_file.display()),
            "--max-connections=2000".to_owned(),
            "--innodb-print-all-deadlocks".to_owned(),
            format!("--ssl-ca={}", certificates.ca.display()),
            format!("--ssl-cert={}", certificates.server_cert.display()),
            format!("--ssl-key={}", certificates.server_key.display()),
        ];
        args.extend(server_args.iter().map(String::as_str));
        let store = SqlServer {
            pooler: None,
            server: Server::new(MYSQLD, args, directory, port),
            client_config: &CLIENT_CONFIG,
            certificates,
        };
        store.start().await?;
        Ok(Box::new(store))
    }
}
