//! An unmodified tonic client and server over tagwire, which on one machine means shared memory. The service is gRPC's
//! standard health check; any other that tonic generates goes in its place.
//!
//!     cd examples/grpc
//!     cargo run                           # both, in one process
//!     cargo run -- serve 127.0.0.1:7000
//!     cargo run -- check 127.0.0.1:7000

use futures::{StreamExt, TryStreamExt, stream};
use hyper_util::rt::TokioIo;
use tagwire::{Listener, Peer, Worker};
use tonic::service::InterceptorLayer;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(Worker::new()?.listen(address).await?).await,
        ["check", address] => check(address).await,
        [] => {
            let listener = Worker::new()?.listen("127.0.0.1:0").await?;
            let address = listener.local_addr().to_string();
            tokio::spawn(serve(listener));
            check(&address).await
        }
        _ => Err("usage: grpc [serve ADDRESS | check ADDRESS]".into()),
    }
}

async fn serve(listener: Listener) -> Result<()> {
    println!("serving on {}", listener.local_addr());
    // Each byte stream that a peer opens is one HTTP/2 connection.
    let streams_of = |peer| stream::unfold(peer, async |peer: Peer| Some((peer.accept_stream().await.ok()?, peer)));
    let connections = listener.incoming().map_ok(|peer| streams_of(peer).map(Ok::<_, tagwire::Error>).boxed());
    let log = InterceptorLayer::new(|request: tonic::Request<()>| {
        request.extensions().get::<Peer>().inspect(|peer| println!("a call over {}", peer.transport()));
        Ok(request)
    });
    let (_reporter, health) = tonic_health::server::health_reporter();
    let server = Server::builder().layer(log).add_service(health);
    Ok(server.serve_with_incoming(connections.try_flatten_unordered(None)).await?)
}

/// A channel that connects on first use, and again after a loss.
fn channel(address: &str) -> Result<Channel> {
    let client = Worker::new()?.client(address);
    let connector = tower::service_fn(move |_| {
        let peer = client.peer();
        async { peer.await?.open_stream().map(TokioIo::new) }
    });
    // The URI only fills HTTP's headers.
    Ok(Endpoint::from_static("http://tagwire").connect_with_connector_lazy(connector))
}

async fn check(address: &str) -> Result<()> {
    let reply = HealthClient::new(channel(address)?).check(HealthCheckRequest::default()).await?;
    println!("the server is {}", reply.get_ref().status().as_str_name());
    Ok(())
}
