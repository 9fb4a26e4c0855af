//! [`Backend`] for `Arc<T>` and `Box<T>`.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{
    claim::{Claim, Release},
    guarantees::{Caution, Guarantees},
    interface::Backend,
    notifier::{WakeUps, Waking},
    response::{Answer, Page, Place},
    runtime::Scheduling,
};
use crate::{error::Result, name::Name, settings::Settings};

macro_rules! implement_backend {
    ($pointer:ident) => {
        #[async_trait]
        #[deny(clippy::missing_trait_methods)]
        impl<T: Backend + ?Sized> Backend for $pointer<T> {
            async fn acquire(&self, claim: &Claim) -> Result<Answer> {
                T::acquire(self, claim).await
            }

            async fn renew(&self, claim: &Claim) -> Result<Answer> {
                T::renew(self, claim).await
            }

            async fn release(&self, claim: &Claim, linger: Duration) -> Result<bool> {
                T::release(self, claim, linger).await
            }

            fn wrapped_backend(&self) -> Option<&dyn Backend> {
                T::wrapped_backend(self)
            }

            async fn acquire_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
                T::acquire_all(self, claims).await
            }

            async fn renew_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
                T::renew_all(self, claims).await
            }

            async fn release_all(&self, releases: &[Release]) -> Vec<Result<bool>> {
                T::release_all(self, releases).await
            }

            async fn look_all(&self, claims: &[Claim]) -> Vec<Result<Answer>> {
                T::look_all(self, claims).await
            }

            fn batch_size(&self) -> usize {
                T::batch_size(self)
            }

            fn attach(&self, notifier: WakeUps) -> Waking {
                T::attach(self, notifier)
            }

            async fn inspect(&self, name: &Name) -> Result<Vec<Place>> {
                T::inspect(self, name).await
            }

            async fn list(&self, prefix: &str, cursor: Option<&str>) -> Result<Page> {
                T::list(self, prefix, cursor).await
            }

            async fn force(&self, name: &Name) -> Result<Vec<Place>> {
                T::force(self, name).await
            }

            async fn ready(&self) -> Result<()> {
                T::ready(self).await
            }

            async fn cautions(&self) -> Result<Vec<Caution>> {
                T::cautions(self).await
            }

            fn guarantees(&self) -> Guarantees {
                T::guarantees(self)
            }

            fn settings(&self) -> Settings {
                T::settings(self)
            }

            fn scheduling(&self) -> Scheduling {
                T::scheduling(self)
            }

            async fn close(&self) {
                T::close(self).await
            }
        }
    };
}

implement_backend!(Arc);
implement_backend!(Box);
