//! Creates the claims of one client, and guarantees that each is renewed and finally released.

use std::{sync::Arc, time::Duration};

use rand::{RngExt, rngs::StdRng};
use tokio::{runtime::Handle, time::timeout};

use super::{
    batch::Dispatcher,
    claim::{LiveClaim, Operation},
    heartbeat::spawn_heartbeat,
    registry::ClaimRegistry,
    release::Releaser,
    transport::Transport,
};
use crate::{
    backend::{Backend, Claim, ClaimId, Label, Scheduling, Share, WakeUps, errors, runtime},
    error::{Error, Result},
    lease,
    name::Name,
    settings::{self, Settings},
    token::Token,
};

pub(crate) struct ClaimManager {
    pub(super) releaser: Arc<Releaser>,
    /// The client number in the top 32 bits, and a mask for the random bits of each claim id. A
    /// forked child inherits the thread's random generator, but its clients have different masks.
    id_mask: ClaimId,
    /// The error that every request returns if the settings are invalid.
    config_error: Option<Error>,
}

impl ClaimManager {
    pub(super) fn new(backend: Arc<dyn Backend>, mut settings: Settings) -> Self {
        let guarantees = backend.guarantees();
        let ttl = guarantees.negotiated_ttl.unwrap_or(settings.ttl);
        settings.ttl = ttl.clamp(lease::MIN_TTL, lease::MAX_TTL);
        let background_handle = match backend.scheduling() {
            Scheduling::Caller => Ok(None),
            _ => runtime::get_handle().map(Some),
        };
        let config_error = settings::check_ttl(ttl, guarantees.grace)
            .and_then(|()| Token::new(0, 0, settings.token_offset))
            .and(background_handle.clone())
            .err();

        let mut rng = create_rng();
        let id_mask = ClaimId(rng.random());
        let transport = Transport::new(backend, guarantees, settings, rng.random_range(0.5..=1.0));
        let registry = Arc::new(ClaimRegistry::default());
        let notifier = WakeUps::new(Arc::<ClaimRegistry>::downgrade(&registry), id_mask.client());
        let _runtime_context = background_handle.ok().flatten().map(Handle::enter);
        (transport.schedule).set_waking(transport.backend().attach(notifier));
        Self {
            releaser: Arc::new(Releaser::new(
                Arc::new(Dispatcher::new(transport)),
                registry,
            )),
            id_mask,
            config_error,
        }
    }

    pub(crate) fn transport(&self) -> &Transport {
        &self.releaser.dispatcher.transport
    }

    /// Fails in a forked child, or if the settings are invalid. Takes no lock.
    pub(super) fn check_configuration(&self) -> Result<()> {
        self.transport().executor.fork_detector.check_process()?;
        self.config_error.clone().map_or(Ok(()), Err)
    }

    /// Creates a claim and registers it for renewal and release, before any request is sent.
    pub(super) fn create_claim(
        &self,
        name: &Name,
        share: Share,
        label: &Label,
        waits: bool,
    ) -> Result<Arc<LiveClaim>> {
        let Transport {
            executor, settings, ..
        } = self.transport();
        let claim = Claim {
            name: name.clone(),
            id: ClaimId(self.id_mask.0 ^ (rand::random::<u128>() >> 32)),
            share,
            lease: settings.ttl,
            label: label.clone(),
            waits,
        };
        let fork_detector = executor.fork_detector.clone();
        let claim = Arc::new(LiveClaim::new(claim, executor.clock(), fork_detector));
        if self.releaser.registry.register_claim(&claim)? {
            spawn_heartbeat(&self.releaser);
        }
        Ok(claim)
    }

    /// Renews `claim` now, and repeats the request once if the connection may have been stale. The
    /// claim's state reflects the response. After a failure, the heartbeat sends the next renewal.
    pub(crate) async fn renew_claim(&self, claim: &Arc<LiveClaim>) {
        let send_renewal = || {
            self.releaser
                .dispatcher
                .send_request(Operation::Renew, claim)
        };
        let sent_at = claim.clock.now();
        if let Err(error) = send_renewal().await
            && errors::may_be_stale_connection(&error, claim.clock.now() - sent_at)
        {
            let _ = send_renewal().await;
        }
    }

    /// Ends the hold on `claim` after `max_hold`, and releases it then even if its guard exists.
    pub(crate) fn limit_hold(&self, claim: &Arc<LiveClaim>, max_hold: Duration) {
        claim.set_max_hold(max_hold);
        let (releaser, claim) = (Arc::clone(&self.releaser), Arc::clone(claim));
        self.transport().executor.spawn(async move {
            if timeout(max_hold, claim.wait_for_end()).await.is_err() {
                releaser.start_release(claim);
            }
        });
    }
}

/// Seeds a generator from the operating system, because a forked child inherits the state of the
/// thread's generator.
fn create_rng() -> StdRng {
    use rand::SeedableRng;
    StdRng::try_from_rng(&mut rand::rngs::SysRng).unwrap_or_else(|_| rand::make_rng())
}
