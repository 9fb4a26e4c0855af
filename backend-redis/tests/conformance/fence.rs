//! Reads and writes through `Fence`.

use anyhow::{Result, ensure};
use leasehold_conformance::{Case, Context, cases, wait_until};
use leasehold_core::{
    ErrorKind::{Config, InvalidInput, Lost},
    Token,
};
use leasehold_redis::Fence;

use crate::support::{RawClient, build_key, expect_error, get_server, start_isolated_cluster_node};

pub(crate) fn list_cases() -> Vec<Case> {
    cases![
        stale_token_is_rejected_after_a_newer_read_or_write,
        foreign_data_is_rejected_and_not_modified,
        fence_accepts_any_key_on_a_cluster,
    ]
}

fn build_token(value: i64) -> Result<Token> {
    Ok(value.try_into()?)
}

async fn stale_token_is_rejected_after_a_newer_read_or_write(cx: Context) -> Result<()> {
    let connection = &mut RawClient::connect(get_server(&cx)?).await?.connection;
    // Covers consecutive tokens that differ in digit count, and ones that round to the same `f64`.
    for base in [9, 1 << 60, i64::MAX - 2] {
        let fence = Fence::new(build_key(&cx, &format!("-stock/{base}")));
        let old_token = build_token(base)?;
        let new_token = build_token(base + 1)?;
        let newest_token = build_token(base + 2)?;
        ensure!(fence.read::<u32>(connection, old_token).await?.is_none());
        fence.write(connection, old_token, 10).await?;
        fence.write(connection, old_token, 9).await?;
        ensure!(fence.read(connection, new_token).await? == Some(9));
        let result = fence.write(connection, old_token, 8).await;
        expect_error(result, Lost, &[&new_token.to_string()])?;
        expect_error(
            fence.read::<u32>(connection, old_token).await,
            Lost,
            &["newer"],
        )?;
        ensure!(fence.read(connection, new_token).await? == Some(9));
        fence.write(connection, newest_token, "").await?;
        expect_error(
            fence.write(connection, new_token, 7).await,
            Lost,
            &["newer"],
        )?;
        ensure!(fence.read(connection, newest_token).await? == Some(String::new()));
    }
    Ok(())
}

async fn foreign_data_is_rejected_and_not_modified(cx: Context) -> Result<()> {
    let (admin, token) = (RawClient::connect(get_server(&cx)?).await?, build_token(1)?);
    let connection = &mut admin.connection.clone();
    let [string_key, v2_key, unfenced_key] =
        ["-string", "-v2", "-unfenced"].map(|suffix| build_key(&cx, suffix));
    admin.run_command(&["SET", &string_key, "original"]).await?;
    admin
        .run_command(&[
            "HSET",
            &v2_key,
            "fence",
            "leasehold/2 x",
            "value",
            "original",
        ])
        .await?;
    admin
        .run_command(&["HSET", &unfenced_key, "value", "not a number"])
        .await?;

    let result = Fence::new(&string_key).write(connection, token, 1).await;
    expect_error(result, Config, &[&string_key, "hash"])?;
    let result = Fence::new(&v2_key).write(connection, token, 1).await;
    expect_error(result, Config, &["upgrade"])?;
    let result = Fence::new(&unfenced_key)
        .read::<u32>(connection, token)
        .await;
    expect_error(result, InvalidInput, &["u32"])?;

    let string_value: String = admin.send_command(&["GET", &string_key]).await?;
    let v2_value: String = admin.send_command(&["HGET", &v2_key, "value"]).await?;
    ensure!(string_value == "original");
    ensure!(v2_value == "original");
    Ok(())
}

async fn fence_accepts_any_key_on_a_cluster(_: Context) -> Result<()> {
    let (node, _bus_port) = start_isolated_cluster_node().await?;
    let mut admin = RawClient::connect(&node).await?;
    admin
        .run_command(&["CLUSTER", "ADDSLOTSRANGE", "0", "16383"])
        .await?;
    wait_until("the cluster to accept commands", || {
        admin.run_command(&["GET", "x"])
    })
    .await?;
    for key in ["plain", "{a}b", "a{}b", "}"] {
        let (fence, connection) = (Fence::new(key), &mut admin.connection);
        fence.write(connection, build_token(2)?, key).await?;
        let result = fence.write(connection, build_token(1)?, "stale").await;
        expect_error(result, Lost, &["newer"])?;
        ensure!(fence.read(connection, build_token(2)?).await? == Some(key.to_owned()));
    }
    Ok(())
}
