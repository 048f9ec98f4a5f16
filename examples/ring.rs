//! Passes a token round all ranks of a job; each adds its rank to it.
//!
//!     cargo build --release --example ring
//!     cargo run --release -- run -n 4 target/release/examples/ring
//!
//! Started with no launcher, it is a ring of one.

const TOKEN: u64 = 1;

#[tokio::main]
async fn main() -> tagwire::Result<()> {
    let world = tagwire::init().await?;
    let (rank, size) = (world.rank(), world.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);

    if rank == 0 {
        world.send(next, TOKEN, vec![0u32]).await?;
    }
    let mut visited = world.recv_into(previous, TOKEN, Vec::<u32>::new()).await?.into_payload();
    if rank == 0 {
        println!("the token came back by way of ranks {visited:?}");
    } else {
        visited.push(rank as u32);
        world.send(next, TOKEN, visited).await?;
    }

    // Without this, the last send might not be delivered, and the other ranks would take this one for lost.
    world.close().await
}
