//! Temporary servers that are terminated with the test process, even if it is killed.

mod certificates;
mod directory;
mod file_limit;
mod port;
mod process;
mod program;
mod server;
mod watchdog;

pub use rustix::process::Signal;

pub use self::{
    certificates::Certificates,
    directory::Folder,
    file_limit::raise_open_file_limit,
    port::Port,
    process::Process,
    program::{FAKETIME, Program},
    server::Server,
};
