//! A service that sends every message back, and a client for it. No launcher is involved.
//!
//!     cargo run --example echo_service                          # both in one process; ends by itself
//!     cargo run --example echo_service serve 127.0.0.1:7000     # runs until interrupted
//!     cargo run --example echo_service ask 127.0.0.1:7000 hello

use std::{env, process};

use tagwire::{ErrorKind, Listener, Peer, Result, TagFilter, Worker};

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let worker = Worker::new()?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(worker.listen(address).await?).await,
        ["ask", address, ref words @ ..] => ask(&worker, address, words).await,
        [] => {
            let listener = worker.listen("127.0.0.1:0").await?;
            let address = listener.local_addr().to_string();
            tokio::select! {
                failure = serve(listener) => failure,
                done = ask(&worker, &address, &["one", "two", "three"]) => done,
            }
        }
        _ => {
            eprintln!("usage: echo_service [serve ADDRESS | ask ADDRESS WORD...]");
            process::exit(2)
        }
    }
}

async fn serve(listener: Listener) -> Result<()> {
    println!("listening on {}", listener.local_addr());
    loop {
        let peer = listener.accept().await?;
        tokio::spawn(async move {
            if let Err(error) = echo(&peer).await {
                eprintln!("client {}: {error}", peer.id());
            }
        });
    }
}

async fn echo(peer: &Peer) -> Result<()> {
    loop {
        match peer.recv(TagFilter::ANY).await {
            Ok(request) => peer.send(request.tag(), request.into_payload()).await?,
            Err(error) if error.kind() == ErrorKind::Closed => return peer.close().await,
            Err(error) => return Err(error),
        }
    }
}

async fn ask(worker: &Worker, address: &str, words: &[&str]) -> Result<()> {
    let peer = worker.connect(address).await?;
    println!("connected over {}", peer.transport());
    // Each request has its own tag, so all can be under way at once and each reply still finds its asker.
    let requests: Vec<_> = (0..).zip(words).map(|(tag, &word)| (peer.send(tag, word), peer.recv(tag))).collect();
    for (sent, reply) in requests {
        sent.await?;
        let reply = reply.await?;
        println!("reply {}: {}", reply.tag(), String::from_utf8_lossy(&reply));
    }
    peer.close().await
}
