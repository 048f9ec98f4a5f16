//! A TCP relay on loopback, which records what passes and can meddle with it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};

pub const TO_SERVER: usize = 0;
pub const TO_CLIENT: usize = 1;

/// What is done to one direction's bytes, by their offset.
#[derive(Clone, Copy, Debug, Default)]
pub enum Meddling {
    #[default]
    None,
    Change(usize),
    Drop(usize),
    /// The bytes from the first offset up to the second go twice.
    Replay(usize, usize),
    /// Nothing passes any more, though all is acknowledged.
    Stall,
}

#[derive(Default)]
struct Direction {
    seen: Vec<u8>,
    meddling: Meddling,
}

/// It carries one connection, and refuses further ones.
pub struct Relay {
    pub address: SocketAddr,
    directions: [Arc<Mutex<Direction>>; 2],
}

impl Relay {
    pub async fn to(server: SocketAddr) -> Relay {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Relay { address: listener.local_addr().unwrap(), directions: Default::default() };
        let [up, down] = relay.directions.clone();
        tokio::spawn(async move {
            let sockets = [listener.accept().await.unwrap().0, TcpStream::connect(server).await.unwrap()];
            sockets.iter().for_each(|socket| socket.set_nodelay(true).unwrap());
            let [(from_client, to_client), (from_server, to_server)] = sockets.map(TcpStream::into_split);
            tokio::spawn(forward(from_client, to_server, up));
            tokio::spawn(forward(from_server, to_client, down));
        });
        relay
    }

    pub fn meddle(&self, direction: usize, meddling: Meddling) {
        self.directions[direction].lock().unwrap().meddling = meddling;
    }

    pub fn seen(&self, direction: usize) -> Vec<u8> {
        self.directions[direction].lock().unwrap().seen.clone()
    }
}

async fn forward(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, direction: Arc<Mutex<Direction>>) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(len @ 1..) = from.read(&mut buffer).await {
        let passed = direction.lock().unwrap().pass(&buffer[..len]);
        if to.write_all(&passed).await.is_err() {
            return;
        }
    }
    if matches!(direction.lock().unwrap().meddling, Meddling::Stall) {
        to.forget();
    }
}

impl Direction {
    fn pass(&mut self, bytes: &[u8]) -> Vec<u8> {
        let (start, mut passed) = (self.seen.len(), bytes.to_vec());
        self.seen.extend(bytes);
        let is_here = |offset: usize| (start..self.seen.len()).contains(&offset);
        match self.meddling {
            Meddling::Change(offset) if is_here(offset) => passed[offset - start] ^= 0x10,
            Meddling::Drop(offset) if is_here(offset) => _ = passed.remove(offset - start),
            Meddling::Replay(first, end) if is_here(end - 1) => {
                passed.splice(end - start..end - start, self.seen[first..end].iter().copied());
            }
            Meddling::Stall => passed.clear(),
            _ => {}
        }
        passed
    }
}
