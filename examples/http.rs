//! An unmodified `hyper` HTTP/2 client and server, talking over one byte stream.
//!
//!     cargo run --example http                           # both, in one process
//!     cargo run --example http -- serve 127.0.0.1:7000
//!     cargo run --example http -- get 127.0.0.1:7000

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response, client, server, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tagwire::{Listener, Peer, Worker};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => serve(Worker::new()?.listen(address).await?).await,
        ["get", address] => get(address).await,
        [] => {
            let listener = Worker::new()?.listen("127.0.0.1:0").await?;
            let address = listener.local_addr().to_string();
            tokio::spawn(serve(listener));
            get(&address).await
        }
        _ => Err("usage: http [serve ADDRESS | get ADDRESS]".into()),
    }
}

async fn serve(listener: Listener) -> Result<()> {
    println!("serving on {}", listener.local_addr());
    loop {
        tokio::spawn(serve_peer(listener.accept().await?));
    }
}

/// Each byte stream that the peer opens is one HTTP/2 connection.
async fn serve_peer(peer: Peer) {
    while let Ok(stream) = peer.accept_stream().await {
        let server = server::conn::http2::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(stream), service_fn(answer)));
    }
}

async fn answer(request: Request<Incoming>) -> Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let len = body.collect().await?.to_bytes().len();
    Ok(Response::new(format!("{} got {len} bytes", head.uri.path()).into()))
}

/// Makes three requests at once.
async fn get(address: &str) -> Result<()> {
    let peer = Worker::new()?.connect(address).await?;
    let stream = TokioIo::new(peer.open_stream()?);
    let (client, connection) = client::conn::http2::handshake(TokioExecutor::new(), stream).await?;
    let connection = tokio::spawn(connection);

    let exchanges = [("/empty", 0), ("/small", 100), ("/large", 4 << 20)].map(|(path, len)| {
        let mut client = client.clone();
        async move {
            let request =
                Request::post(format!("http://{address}{path}")).body(Full::new(Bytes::from(vec![7; len])))?;
            let (head, body) = client.send_request(request).await?.into_parts();
            let text = String::from_utf8(body.collect().await?.to_bytes().into())?;
            Result::Ok(format!("{:?} {}: {text}", head.version, head.status))
        }
    });
    for line in futures::future::try_join_all(exchanges).await? {
        println!("{line} over {}", peer.transport());
    }
    drop(client);
    connection.await??;
    Ok(peer.close().await?)
}
