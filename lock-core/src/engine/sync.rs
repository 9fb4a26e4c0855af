//! The synchronization primitives of the state machines. Unit tests replace them with loom's.

#[cfg(not(test))]
pub(super) use parking_lot::{Mutex, MutexGuard};
#[cfg(not(test))]
pub(super) use tokio::sync::Notify;

#[cfg(test)]
pub(super) use self::instrumented::{Mutex, MutexGuard, Notify};

#[cfg(test)]
mod instrumented {
    pub(crate) use loom::sync::MutexGuard;
    use loom::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    #[derive(Default)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    /// tokio's `Notify`, with an atomic access per call so that loom permutes the calls.
    #[derive(Default)]
    pub(crate) struct Notify {
        inner: tokio::sync::Notify,
        access_count: AtomicUsize,
    }

    impl Notify {
        pub(crate) fn notified(&self) -> tokio::sync::futures::Notified<'_> {
            self.access_count.fetch_add(1, SeqCst);
            self.inner.notified()
        }

        pub(crate) fn notify_waiters(&self) {
            self.access_count.fetch_add(1, SeqCst);
            self.inner.notify_waiters();
        }
    }
}
