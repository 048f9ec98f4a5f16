use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::{ErrorKind, Result};

fn resolve(builder: Builder, variables: &[(&str, &str)]) -> Result<Config> {
    builder.resolve_with(variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())))
}

fn with(name: &str, value: &str) -> Config {
    resolve(Builder::default(), &[(name, value)]).unwrap()
}

#[test]
fn sizes_and_times_read_in_every_documented_form() {
    for (text, bytes) in [("65536", 65536), ("64k", 65536), (" 64KiB ", 65536), ("1.5 GB", 1_500_000_000), ("0", 0)] {
        assert_eq!(with("TAGWIRE_RECEIVE_BUDGET", text).receive_budget, bytes, "{text}");
    }
    for (text, ms) in [("30", 30_000), ("30S", 30_000), ("500ms", 500), ("2m", 120_000), ("0.25", 250)] {
        assert_eq!(with("TAGWIRE_PEER_TIMEOUT", text).peer_timeout, Duration::from_millis(ms), "{text}");
    }
}

#[test]
fn transports_are_listed_or_excluded() {
    for (text, set) in [(" TCP , shm", "shm,tcp"), ("^verbs", "shm,tcp"), ("^shm,^verbs", "tcp"), ("", "shm,verbs,tcp")]
    {
        assert_eq!(with("TAGWIRE_TRANSPORTS", text).transports.to_string(), set, "{text}");
    }
}

#[test]
fn interfaces_match_by_name_or_subnet() {
    let admits =
        |list, name, address: &str| with("TAGWIRE_INTERFACES", list).interfaces.admits(name, address.parse().unwrap());
    assert!(admits("ETH1", "eth1", "10.0.0.1") && !admits("eth1", "eth10", "10.0.0.1"));
    assert!(admits("10.1.0.0/16", "a", "10.1.255.1") && !admits("10.1.0.0/16", "a", "10.0.0.1"));
    assert!(admits("fd00::/8", "a", "fd12::1") && !admits("fd00::/8", "a", "10.0.0.1"));
    assert!(admits("^docker0", "eth0", "10.0.0.1") && !admits("^docker0", "docker0", "172.17.0.1"));
}

#[test]
fn devices_may_name_a_port() {
    let devices = with("TAGWIRE_DEVICES", "mlx4_0:2, rxe0").devices;
    assert_eq!(devices, [("mlx4_0".to_owned(), Some(2)), ("rxe0".to_owned(), None)]);
}

#[test]
fn ports_are_a_range_or_a_single_port() {
    assert_eq!(with("TAGWIRE_PORTS", " 7001 - 7100 ").ports, Some(7001..=7100));
    assert_eq!(with("TAGWIRE_PORTS", "7001").ports, Some(7001..=7001));
    assert_eq!(resolve(Builder::default().ports(1..=2), &[("TAGWIRE_PORTS", "7001")]).unwrap().ports, Some(1..=2));
}

#[test]
fn eager_limit_is_shown_as_the_value_in_force() {
    for (text, shown) in [("", "128 KiB"), ("0", "0 B"), ("1M", "256 KiB")] {
        let settings = with("TAGWIRE_EAGER_LIMIT", text).describe();
        assert_eq!(settings.iter().find(|line| line.variable == "TAGWIRE_EAGER_LIMIT").unwrap().value, shown);
    }
}

#[test]
fn bad_value_is_an_error_that_names_the_variable_and_what_it_takes() {
    let cases: [(&str, &[&str]); 10] = [
        ("TAGWIRE_TRANSPORTS", &["udp", "^shm,tcp,verbs", "shm,^tcp", ","]),
        ("TAGWIRE_IO", &["select"]),
        ("TAGWIRE_INTERFACES", &["10.0.0.0/33", "10.1/16", "10.1.2", "eth0 eth1"]),
        ("TAGWIRE_PORTS", &["0-10", "7100-7001", "7001-", "1-70000", "7001,7002", "http"]),
        ("TAGWIRE_DEVICES", &["mlx4_0:0", "mlx4_0:x", ":1", "^rxe0"]),
        ("TAGWIRE_EAGER_LIMIT", &["-1", "lots", "1.2.3", "4 pages", "99999999999T"]),
        ("TAGWIRE_JOIN_TIMEOUT", &["0", "1 fortnight"]),
        ("TAGWIRE_RANK", &["-1", "one"]),
        ("TAGWIRE_SIZE", &["0", "99999999"]),
        ("TAGWIRE_ROOT", &["node0", ":7000", "node0:0", "node0:70000", "@"]),
    ];
    for (name, values) in cases {
        for value in values {
            let error = resolve(Builder::default(), &[(name, value)]).expect_err(value);
            let text = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Config);
            assert!(text.contains(name) && text.contains(value) && text.contains("it takes"), "{text}");
        }
    }
}

#[test]
fn code_overrides_the_environment_even_a_broken_one() {
    let builder = Builder::default().eager_limit(7).peer_timeout(Duration::MAX).secret("ours");
    let variables = [("TAGWIRE_EAGER_LIMIT", "junk"), ("TAGWIRE_SECRET", "theirs"), ("TAGWIRE_IO", "Epoll")];
    let config = resolve(builder, &variables).unwrap();
    assert_eq!((config.eager_limit, config.io), (Some(7), Some(IoDriver::Epoll)));
    assert_eq!(config.secret, with("TAGWIRE_SECRET", "ours\n").secret);
    assert!(std::time::Instant::now().checked_add(config.peer_timeout).is_some());
}

#[test]
fn bad_value_in_code_is_an_error_that_names_the_method() {
    let new = Builder::default;
    for (builder, method) in
        [(new().transports([]), "transports"), (new().secret(" "), "secret"), (new().size(0), "size")]
    {
        let text = resolve(builder, &[]).unwrap_err().to_string();
        assert!(text.contains(&format!("Builder::{method}")), "{text}");
    }
}

#[test]
fn unknown_name_gets_a_warning_with_the_nearest_real_one() {
    let config = resolve(Builder::default(), &[("TAGWIRE_TRANSPORT", "tcp"), ("TAGWIRE_IO", ""), ("HOME", "/")]);
    let warnings = config.unwrap().warnings;
    assert_eq!(warnings, ["TAGWIRE_TRANSPORT is not a setting and has no effect; the nearest is TAGWIRE_TRANSPORTS"]);
}

#[test]
fn secret_is_never_shown() {
    let config = with("TAGWIRE_SECRET", "hunter2");
    let shown = format!("{config:?} {:?} {:?}", config.describe(), Builder::default().secret("hunter2"));
    let key = format!("{:?}", config.secret.as_ref().unwrap().key());
    assert!(!shown.contains("hunter2") && !shown.contains(&key), "{shown}");
    let chosen: Vec<_> = config.describe().into_iter().filter(|line| !line.is_default).map(|l| l.variable).collect();
    assert_eq!(chosen, ["TAGWIRE_SECRET"]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_is_read_or_refused_without_a_panic(text in r"[0-9.,:/^@ kmsibé-]{0,45}") {
        for setting in settings::ALL {
            if let Err(error) = resolve(Builder::default(), &[(setting.variable, &text)]) {
                prop_assert!(error.to_string().starts_with(setting.variable));
            }
        }
    }

    #[test]
    fn shown_size_reads_back_exactly(number: u64, shift in 0..64u32) {
        prop_assert_eq!(units::parse_size(&units::format_size(number << shift)), Ok(number << shift));
    }
}

#[test]
fn close_timeout_follows_the_peer_timeout_unless_it_is_set() {
    assert_eq!(with("TAGWIRE_PEER_TIMEOUT", "7s").close_timeout(), Duration::from_secs(7));
    assert_eq!(with("TAGWIRE_CLOSE_TIMEOUT", "2m").close_timeout(), Duration::from_secs(120));
    assert_eq!(with("TAGWIRE_CLOSE_TIMEOUT", " Never ").close_timeout(), Duration::MAX);
    let in_code = Builder::default().close_timeout(Duration::MAX).resolve_with([]).unwrap();
    assert_eq!(in_code.close_timeout(), Duration::MAX);
}
