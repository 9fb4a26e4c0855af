//! URL parsing extracts Leasehold's options, preserves the driver's and never prints the password.

use leasehold_core::{ErrorKind, backend::StoreUrl};
use proptest::{prelude::*, test_runner::RngSeed};
use secrecy::ExposeSecret;

use crate::harness::ms;

fn get_parse_error(url: &str) -> String {
    let error = url.parse::<StoreUrl>().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    error.to_string()
}

#[test]
fn settings_are_extracted_and_driver_options_are_preserved_verbatim() {
    let url = " PostgreSQL://me:p%40ss@db/app?sslmode=require&TTL=5+s&Token-Offset=7&options=-c%20a%3Db&namespace=shop&evictable\n";
    let url: StoreUrl = url.parse().unwrap();
    let settings = url.settings();
    assert_eq!(
        (settings.ttl, settings.token_offset, settings.evictable),
        (ms(5000), 7, true)
    );
    assert_eq!(
        (url.scheme(), settings.namespace.as_str()),
        ("postgresql", "shop")
    );
    assert_eq!(url.password().unwrap().expose_secret(), "p@ss");
    assert_eq!(
        url.for_driver("postgres").expose_secret(),
        "postgres://me:p%40ss@db/app?sslmode=require&options=-c%20a%3Db"
    );
}

#[test]
fn host_list_is_parsed_with_default_ports() {
    let url: StoreUrl = "zk://a,b:2, [::1],[::2]:3/ch%20root".parse().unwrap();
    let expected = [("a", 1), ("b", 2), ("[::1]", 1), ("[::2]", 3)]
        .map(|(host, port)| (host.to_owned(), port));
    assert_eq!(
        (url.hosts(1).unwrap(), url.path()),
        (expected.to_vec(), "/ch root".to_owned())
    );
}

#[test]
fn sqlite_path_is_not_parsed_as_credentials() {
    let url: StoreUrl = "sqlite:C:/me@work/locks.db".parse().unwrap();
    assert_eq!(url.path(), "C:/me@work/locks.db");
}

#[test]
fn parse_error_names_the_cause() {
    for (url, expected_text) in [
        ("localhost", "starts with a scheme"),
        ("redis://h?tll=5s", "did you mean ttl"),
        ("redis://h?namepsace=a", "did you mean namespace"),
        ("redis://h?grase=1s", "did you mean grace"),
        ("redis://h?ttl=1s&ttl=2s", "twice"),
        ("redis://h?ttl=soon", "not a duration"),
        ("redis://h?ttl=0", "from 100ms"),
        ("redis://h?grace=2days", "at most 24h"),
        ("redis://h?namespace=a:b", "ASCII letters"),
        ("redis://h?evictable=maybe", "true or false"),
        ("redis://h?token_offset=-1", "non-negative integer"),
        ("redis://me:a/b@h", "%2F"),
        ("postgres:/me:a@h/db", "two slashes"),
    ] {
        assert!(
            get_parse_error(url).contains(expected_text),
            "{url}: {}",
            get_parse_error(url)
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn unescaped_password_never_appears_in_output(prefix in "[0-9a/?#@:&=,%]{0,4}", suffix in "[0-9a/?#@:&=,%]{0,4}", user in "(me)?", slashes in " ?/{0,3}") {
        let output = match format!("redis:{slashes}{user}:{prefix}hunter{suffix}@host:1/2").parse::<StoreUrl>() {
            Ok(url) => format!("{url:?} {:?} {} {:?}", url.hosts(1), url.path(), url.deny_other_options()),
            Err(error) => format!("{error:?}"),
        };
        prop_assert!(!output.contains("hunter"), "{}", output);
    }

    #[test]
    fn any_text_parses_or_is_a_config_error(text in r"(redis:|é:)?(//)?(ttl=|grace=|[a-z0-9:@/?&=,%\[\]é ]){0,16}") {
        let result = text.parse::<StoreUrl>().and_then(|url| url.hosts(1).map(|_| (url.user(), url.path())));
        prop_assert!(result.err().is_none_or(|error| error.kind() == ErrorKind::Config));
    }
}
