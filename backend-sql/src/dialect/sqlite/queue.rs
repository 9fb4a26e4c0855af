//! Serializes writers fairly.
//!
//! SQLite does not queue the waiters for its write lock: they sleep and retry, so a client that
//! writes continuously can starve a holder's renewals. Leasehold's writers therefore first acquire
//! an operating system lock on an empty file next to the database. That lock provides only fairness.
//! Mutual exclusion depends on SQLite's own lock.

use std::{
    fs::File,
    io,
    pin::Pin,
    sync::{Arc, Weak, mpsc},
    thread,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// A pending write, whose output is the callback that sends the result to the caller.
type Job = Mutex<Option<Pin<Box<dyn Future<Output = Callback> + Send>>>>;
type Callback = Box<dyn FnOnce()>;

/// Runs one client's writes on a dedicated thread, because waiting for the file lock blocks.
#[derive(Clone)]
pub(super) struct WriteQueue(mpsc::Sender<Weak<Job>>);

impl WriteQueue {
    pub(super) fn open(database_path: &str) -> io::Result<Self> {
        let path = format!("{database_path}-queue");
        // Locking requires only read access, which may be all that another user's file permits.
        let file = (File::open(&path))
            .or_else(|_| File::options().append(true).create(true).open(&path))
            .map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}")))?;
        let (sender, jobs) = mpsc::channel();
        let run_jobs = move || jobs.iter().for_each(|job| run_job(&file, &job));
        (thread::Builder::new().name("leasehold-sqlite".to_owned())).spawn(run_jobs)?;
        Ok(Self(sender))
    }

    /// Runs `write` under the file lock, unless this future is dropped before the lock is acquired.
    pub(super) async fn submit_write<T: Send + 'static>(
        &self,
        write: impl Future<Output = T> + Send + 'static,
    ) -> sqlx::Result<T> {
        let (sender, receiver) = oneshot::channel();
        let job: Arc<Job> = Arc::new(Mutex::new(Some(Box::pin(async {
            let output = write.await;
            Box::new(|| drop(sender.send(output))) as Callback
        }))));
        (self.0.send(Arc::downgrade(&job))).map_err(|_| sqlx::Error::WorkerCrashed)?;
        receiver.await.map_err(|_| sqlx::Error::WorkerCrashed)
    }
}

fn run_job(file: &File, job: &Weak<Job>) {
    // If a signal interrupts `lock`, the write runs out of order, which is safe.
    let lock_result = file.lock();
    let write = job.upgrade().and_then(|job| job.lock().take());
    let send_result = write.map(futures_executor::block_on);
    if let Err(error) = lock_result.and_then(|()| file.unlock()) {
        tracing::debug!(%error, "failed to lock or unlock the SQLite queue file");
    }
    // The result is sent after the unlock, so a process that is suspended after its request has
    // returned does not block other processes.
    if let Some(send_result) = send_result {
        send_result();
    }
}

#[cfg(test)]
mod tests {
    use std::{
        pin::pin,
        task::{Context, Wake, Waker},
    };

    use leasehold_conformance::supervise::Folder;

    use super::*;

    /// A waker that sends true if the file is unlocked when it is woken.
    struct LockProbe(File, mpsc::Sender<bool>);

    impl Wake for LockProbe {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0.try_lock().is_ok()).unwrap();
        }
    }

    #[test]
    fn file_is_unlocked_before_caller_is_woken() {
        let directory = Folder::new().unwrap();
        let database_path = directory.path().join("locks.db").display().to_string();
        let queue = WriteQueue::open(&database_path).unwrap();
        let open_queue_file = || File::open(format!("{database_path}-queue")).unwrap();
        let (sender, receiver) = mpsc::channel();
        let waker = Waker::from(Arc::new(LockProbe(open_queue_file(), sender)));

        let other_writer = open_queue_file();
        other_writer.lock().unwrap();
        let mut write = pin!(queue.submit_write(async {}));
        let poll = write.as_mut().poll(&mut Context::from_waker(&waker));
        assert!(poll.is_pending());
        other_writer.unlock().unwrap();
        assert!(receiver.recv().unwrap());
    }
}
