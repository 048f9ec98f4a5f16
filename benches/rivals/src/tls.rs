//! Echo and bulk transfer through TLS on loopback. Both stacks have the same rustls, provider and kind of certificate.

use std::sync::Arc;

use futures::{SinkExt, TryStreamExt};
use tagwire::{Bytes, CertificateDer, Peer, PrivateKeyDer, Transport, Worker};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::child::{rate, with_server};
use crate::{block_on, heading, row};

/// The client sends so many messages of this size, and the server answers with `REPLY`.
fn shape(load: &str) -> (usize, usize) {
    if load != "stream" { (1, REPLY.len()) } else { (16, 1 << 20) }
}

static REPLY: [u8; 64] = [7; 64];

pub fn compare() -> bool {
    heading("tokio-rustls");
    let rows = [
        ("echo of 64 B, 1 client, 1,000/s", "echo", 1),
        ("echo of 64 B, 100 clients, 1,000/s", "echo", 100),
        ("the same, with their length frames", "framed", 100),
        ("stream of 1 MiB messages, MiB/s", "stream", 1),
    ];
    let met = rows.map(|(title, load, clients)| {
        let scale = if load != "stream" { 1.0 } else { 16_000.0 };
        let measure =
            |stack| scale * with_server(&["tls", stack, load], |line| block_on(drive(stack, load, clients, line)));
        row(title, 0.95..=f64::INFINITY, || measure("tokio"), || measure("tagwire"))
    });
    met == [true; 4]
}

pub fn serve(stack: &str, load: &str) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (certificate, key) =
        (made.cert.der().clone(), PrivateKeyDer::try_from(made.signing_key.serialize_der()).unwrap());
    let bytes: Vec<_> = certificate.iter().map(u8::to_string).collect();
    let (announce, (count, len)) = (|address| println!("{address} {}", bytes.join(" ")), shape(load));
    block_on(async {
        if stack == "tagwire" {
            let worker = Worker::builder().transports([Transport::Tcp]).tls_identity(vec![certificate], key);
            let listener = worker.build().unwrap().listen("127.0.0.1:0").await.unwrap();
            announce(listener.local_addr());
            loop {
                tokio::spawn(serve_peer(listener.accept().await.unwrap(), count));
            }
        }
        let config = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)
            .unwrap();
        let (acceptor, listener) =
            (TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
        announce(listener.local_addr().unwrap());
        loop {
            let socket = listener.accept().await.unwrap().0;
            socket.set_nodelay(true).unwrap();
            let stream = acceptor.accept(socket).await.unwrap();
            if load == "framed" {
                tokio::spawn(serve_frames(stream))
            } else {
                tokio::spawn(serve_stream(stream, count, len))
            };
        }
    })
}

async fn serve_peer(peer: Peer, count: usize) -> tagwire::Result<()> {
    let mut buffers = vec![Vec::<u8>::new(); count];
    let mut receives = Vec::new();
    loop {
        receives.extend(buffers.drain(..).map(|buffer| peer.recv_into(0, buffer)));
        for receive in receives.drain(..) {
            buffers.push(receive.await?.into_payload());
        }
        peer.send(0, Bytes::from_static(&REPLY)).await?;
    }
}

async fn serve_stream(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    count: usize,
    len: usize,
) -> std::io::Result<()> {
    let mut buffers = vec![vec![0; len]; count];
    loop {
        for buffer in &mut buffers {
            stream.read_exact(buffer).await?;
        }
        stream.write_all(&REPLY).await?;
        stream.flush().await?;
    }
}

async fn serve_frames(stream: impl AsyncRead + AsyncWrite + Unpin) -> std::io::Result<()> {
    let mut frames = Framed::new(stream, LengthDelimitedCodec::new());
    while frames.try_next().await?.is_some() {
        frames.send(Bytes::from_static(&REPLY)).await?;
    }
    Ok(())
}

/// `line` has the server's address and its certificate.
async fn drive(stack: &str, load: &str, clients: usize, line: &str) -> f64 {
    let (address, certificate) = line.split_once(' ').unwrap();
    let root = CertificateDer::from(certificate.split(' ').map(|byte| byte.parse().unwrap()).collect::<Vec<u8>>());
    let ((count, len), mut peers, mut streams) = (shape(load), Vec::new(), Vec::new());
    let message = Bytes::from(vec![1; len]);
    if stack == "tagwire" {
        let worker = Worker::builder().transports([Transport::Tcp]).tls_trust(vec![root]).build().unwrap();
        for _ in 0..clients {
            peers.push((worker.connect(address).await.unwrap(), message.clone(), Vec::new()));
        }
        let once = async move |(peer, message, sends): &mut (Peer, Bytes, Vec<_>)| {
            sends.extend((0..count).map(|_| peer.send(0, message.clone())));
            for send in sends.drain(..) {
                send.await.unwrap();
            }
            assert_eq!(*peer.recv(0).await.unwrap(), REPLY);
        };
        return rate(peers, once).await;
    }
    let mut roots = RootCertStore::empty();
    roots.add(root).unwrap();
    let connector = TlsConnector::from(Arc::new(
        ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth(),
    ));
    for _ in 0..clients {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        streams.push((connector.connect("127.0.0.1".try_into().unwrap(), socket).await.unwrap(), message.clone()));
    }
    if load == "framed" {
        let once = async |(frames, message): &mut (Framed<_, LengthDelimitedCodec>, Bytes)| {
            frames.send(message.clone()).await.unwrap();
            assert_eq!(*frames.try_next().await.unwrap().unwrap(), REPLY);
        };
        let framed = |(stream, message)| (Framed::new(stream, LengthDelimitedCodec::new()), message);
        return rate(streams.into_iter().map(framed).collect(), once).await;
    }
    let once = async move |(stream, message): &mut (tokio_rustls::client::TlsStream<TcpStream>, Bytes)| {
        for _ in 0..count {
            stream.write_all(message).await.unwrap();
        }
        stream.flush().await.unwrap();
        let mut reply = [0; REPLY.len()];
        stream.read_exact(&mut reply).await.unwrap();
        assert_eq!(reply, REPLY);
    };
    rate(streams, once).await
}
