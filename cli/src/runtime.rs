//! The single-threaded async runtime.

use crate::failure::Failure;

/// Runs `future` on the current thread. Returns without waiting for leftover blocking tasks, such
/// as a DNS lookup that hangs.
pub(crate) fn block_on<T>(future: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(future);
    runtime.shutdown_background();
    result
}
