//! Detection of use after `fork`.
//!
//! A forked child shares its parent's sockets and epoll instance, and has none of its other
//! threads. A request from the child would act on the parent's claims, a mutex may be locked
//! permanently, and dropping a connection would deregister it for the parent too.

use crate::error::{Error, Result};

/// Identifies the process in which it was created. A check makes no system call.
#[derive(Clone, Debug, Default)]
pub(crate) struct ForkDetector(forkguard::Guard);

impl ForkDetector {
    /// Returns true in a process that was forked after `self` was created.
    pub(crate) fn is_forked(&self) -> bool {
        // `detected_fork` resets the guard, so it is called on a copy.
        self.0.clone().detected_fork()
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if self.is_forked() {
            return Err(Error::unsupported(
                "this client was created before fork, and only the parent process can use it: \
                 connect again in the child process",
            ));
        }
        Ok(())
    }
}
