//! The workloads of the comparison, and the peers that run each of them.

use std::time::Duration;

use anyhow::Result;
use clap::ValueEnum;

use crate::{
    contenders::Contender,
    sample::Sample,
    stores::{StoreAddress, StoreKind},
    workloads::{self, CounterStore, LateGrants, NameMode, ReleaseMode, WARM_UP_DURATION},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Workload {
    /// One task acquires and releases one name
    #[value(name = "solo")]
    SingleTask,
    /// Like `solo`, but releases by dropping the guard
    #[value(name = "dropped")]
    ReleaseOnDrop,
    /// 8 clients with one task each acquire one name in a loop
    #[value(name = "relay")]
    ContendedLoop,
    /// 500 tasks on 4 clients each acquire one name once
    #[value(name = "sale")]
    ContendedBurst,
    /// 256 tasks of one client acquire a unique name in each cycle
    // This runs last, because it can leave the server with background cleanup work.
    #[value(name = "spread")]
    UniqueNames,
}

impl Workload {
    pub(super) fn list_peers(self, store: StoreKind) -> Vec<Contender> {
        use Contender::*;
        let is_contended = matches!(self, Self::ContendedLoop | Self::ContendedBurst);
        let mut peers = match store {
            StoreKind::Redis | StoreKind::Redlock if is_contended => {
                vec![Rslock, RslockFastRetry, DistributedLockRedis]
            }
            StoreKind::Redis | StoreKind::Redlock => vec![Rslock, DistributedLockRedis],
            StoreKind::Postgres if is_contended => vec![DistributedLockPostgres],
            StoreKind::Postgres => vec![DistributedLockPostgres, DistributedLockPostgresTryFirst],
            StoreKind::MariaDb => vec![DistributedLockMySql],
            StoreKind::ZooKeeper => vec![ZooKeeperClient],
            StoreKind::Sqlite | StoreKind::Memcached => vec![],
            StoreKind::Sentinel | StoreKind::Cluster => return vec![],
        };
        peers.push(Recipe(store));
        peers.extend((self == Self::ContendedBurst).then_some(Mutex));
        peers
    }

    /// Runs one round on new clients, so that a contender's background work cannot affect the next
    /// contender's round.
    pub(super) async fn run_round(
        self,
        contender: Contender,
        address: &StoreAddress,
        counter_store: &CounterStore,
        duration: Duration,
    ) -> Result<Sample> {
        let (client_count, tasks_per_client) = match self {
            Self::SingleTask | Self::ReleaseOnDrop => (1, 1),
            Self::ContendedLoop => (8, 1),
            Self::ContendedBurst => (4, 125),
            Self::UniqueNames => (1, 256),
        };
        let group = contender
            .connect_group(address, client_count, tasks_per_client)
            .await?;
        workloads::warm_up_clients(&group, WARM_UP_DURATION).await?;
        let run_uncontended = |name_mode, release_mode| {
            workloads::run_uncontended(&group, name_mode, release_mode, duration)
        };
        let sample = match self {
            Self::ReleaseOnDrop if contender.releases_on_drop() => {
                run_uncontended(NameMode::PerTask, ReleaseMode::Dropped).await
            }
            Self::SingleTask | Self::ReleaseOnDrop => {
                run_uncontended(NameMode::PerTask, ReleaseMode::Awaited).await
            }
            // The round duration bounds the measurable wait, so a short round would hide
            // starvation.
            Self::ContendedLoop => {
                workloads::run_contended_loop(
                    &group,
                    counter_store,
                    1,
                    2 * duration,
                    LateGrants::Ignored,
                )
                .await
            }
            Self::ContendedBurst => {
                workloads::run_contended_bursts(&group, counter_store, duration).await
            }
            Self::UniqueNames => run_uncontended(NameMode::PerCycle, ReleaseMode::Awaited).await,
        };
        group.close().await;
        sample
    }
}
