//! Runs the conformance suite and the ZooKeeper-specific tests against ZooKeeper servers.

mod access;
mod curator;
mod ensemble;
mod recipe;
mod runtimes;
mod scale;
mod support;
#[cfg(feature = "tls")]
mod tls;
mod watches;
mod wrappers;

use std::process::ExitCode;

use leasehold_conformance::{
    Subject, Suite,
    servers::{Existing, ZooKeeper},
};
use leasehold_zookeeper::ZooKeeperBackend;

/// The driver's process-wide reactor thread does not exist in a forked child.
const EXPECTED_SKIPS: &[&str] = &[
    "processes::forked_child_connects_again_and_is_excluded_async",
    "processes::forked_child_connects_again_and_is_excluded_blocking",
];

fn main() -> ExitCode {
    #[cfg(feature = "tls")]
    if let Ok(url) = std::env::var(tls::PROVIDER_CHECK_URL_ENV_VAR) {
        tls::check_crypto_provider(&url).unwrap();
        return ExitCode::SUCCESS;
    }
    let build_subject = |topology| {
        Subject::served(topology, ZooKeeperBackend::connect).expect_skips(EXPECTED_SKIPS)
    };
    let external_servers = Existing::from_env(&["zookeeper", "zk"]);
    let standalone_cases = [
        access::list_cases(),
        recipe::list_cases(),
        runtimes::list_cases(),
        scale::list_cases(),
        watches::list_cases(),
        wrappers::list_cases(),
    ];
    let suite = Suite::new()
        .subject(build_subject(ZooKeeper::single()).with(standalone_cases.concat()))
        .test(
            "zookeeper::curator::shared_counter_loses_no_update",
            &[
                ZooKeeper::JAVA,
                ZooKeeper::JAR,
                support::JDK,
                curator::CURATOR_RECIPES_JAR,
            ],
            curator::shared_counter_loses_no_update,
        )
        .test(
            "zookeeper::recipe::queue_order_is_preserved_after_sequence_overflow",
            &[ZooKeeper::JAVA, ZooKeeper::JAR, support::JDK],
            recipe::queue_order_is_preserved_after_sequence_overflow,
        )
        .subject(build_subject(ZooKeeper::ensemble()).with(ensemble::list_cases()))
        .subject(
            Subject::served(
                ZooKeeper::ensemble().partitionable(),
                ZooKeeperBackend::connect,
            )
            .expect_skips(&[])
            .only(ensemble::list_partition_cases()),
        )
        .subjects(external_servers.map(|topology| {
            Subject::served(topology, ZooKeeperBackend::connect).expect_skips(EXPECTED_SKIPS)
        }));
    #[cfg(feature = "tls")]
    let suite = suite.subject(
        Subject::served(ZooKeeper::single().tls(), ZooKeeperBackend::connect)
            .expect_skips(&[])
            .only(tls::list_cases()),
    );
    suite.run()
}
