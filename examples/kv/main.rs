//! A key-value service with a worker for each core on one port, which loses no call when it is stopped.
//!
//!     cargo run --example kv                                   # a server and a client, in one process
//!     cargo run --example kv -- serve 127.0.0.1:7000           # until SIGTERM or Ctrl-C
//!     cargo run --example kv -- put 127.0.0.1:7000 colour red
//!     cargo run --example kv -- get 127.0.0.1:7000 colour

mod store;

use std::net::{SocketAddr, TcpListener};
use std::process::ExitCode;

use futures::FutureExt;
use futures::future::join_all;
use socket2::{Domain, Socket, Type};
use store::{Command, Map};
use tagwire::Worker;
use tokio::signal::unix::{SignalKind, signal};
use tower::BoxError;

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(address, |address| println!("serving on {address}")).await,
        ["get", address, key] => ask(address, Command::Get { key }).await,
        ["put", address, key, value] => ask(address, Command::Put { key, value }).await,
        [] => demonstrate().await,
        _ => Err("usage: kv [serve ADDRESS | get ADDRESS KEY | put ADDRESS KEY VALUE]".into()),
    };
    result.map_err(|error| eprintln!("kv: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Serves until a signal comes, and then answers what it has begun.
async fn serve(address: &str, announce: impl FnOnce(SocketAddr)) -> Result<(), BoxError> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shutdown = async move { _ = tokio::select! { got = terminate.recv() => got, got = interrupt.recv() => got } };
    let (shutdown, service, mut servers) = (shutdown.shared(), store::service(Map::default()), Vec::new());
    let cannot_listen = |error| format!("cannot listen on {address}: {error}");
    let mut address = tokio::net::lookup_host(address).await.map_err(cannot_listen)?.next().ok_or("no such address")?;
    // A worker uses one core at a time. The kernel spreads the clients over the sockets.
    for _ in 0..std::thread::available_parallelism()?.get() {
        let listener = Worker::new()?.listen_on(shared_port(address).map_err(cannot_listen)?)?;
        address = listener.local_addr();
        servers.push(tokio::spawn(listener.serve(service.clone(), shutdown.clone())));
    }
    announce(address);
    for ended in join_all(servers).await {
        ended??;
    }
    println!("stopped, with every call answered or refused");
    Ok(())
}

fn shared_port(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    Ok(socket.into())
}

async fn ask(address: &str, command: Command<'_>) -> Result<(), BoxError> {
    let verb = if matches!(command, Command::Get { .. }) { "is" } else { "was" };
    match store::ask(&Worker::new()?.client(address), command).await? {
        Some(value) => println!("the value {verb} {value}"),
        None => println!("there {verb} no value"),
    }
    Ok(())
}

async fn demonstrate() -> Result<(), BoxError> {
    let (announce, announced) = tokio::sync::oneshot::channel();
    let client = async {
        let address: &String = &announced.await?;
        ask(address, Command::Put { key: "colour", value: "red" }).await?;
        ask(address, Command::Get { key: "colour" }).await?;
        Ok(rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::TERM)?)
    };
    tokio::try_join!(serve("127.0.0.1:0", |address| _ = announce.send(address.to_string())), client).map(drop)
}
