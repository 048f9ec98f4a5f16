//! The example `kv`'s calls beside tonic's unary ones, over one connection. tonic's service is its health check, which
//! also looks a string up in a map. Both have the same time-out and concurrency limit.

#[path = "../../../examples/kv/store.rs"]
mod store;

use std::time::Duration;

use store::Command;
use tagwire::{Client, Transport, Worker};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint, Server};
use tonic_health::pb::{HealthCheckRequest, health_client::HealthClient};

use crate::child::{rate, with_server};
use crate::{block_on, heading, row};

const KEY: &str = "colour";

pub fn compare() -> bool {
    heading("tonic");
    let met = [("tcp", 3.0), ("shm", 20.0)].map(|(transport, goal)| {
        [1, 64].map(|tasks| {
            let measure = |stack| with_server(&["calls", stack], |address| block_on(drive(stack, tasks, address)));
            let title = format!("calls over {transport}, {tasks} at a time, 1,000/s");
            row(&title, goal..=f64::INFINITY, || measure("tonic"), || measure(transport))
        })
    });
    met == [[true; 2]; 2]
}

fn worker(transport: &str) -> Worker {
    Worker::builder().transports([if transport == "shm" { Transport::Shm } else { Transport::Tcp }]).build().unwrap()
}

pub fn serve(stack: &str) {
    block_on(async {
        if stack != "tonic" {
            let listener = worker(stack).listen("127.0.0.1:0").await.unwrap();
            println!("{}", listener.local_addr());
            return listener.serve(store::service(store::Map::default()), std::future::pending()).await.unwrap();
        }
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap().with_nodelay(Some(true));
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_service_status(KEY, tonic_health::ServingStatus::Serving).await;
        println!("{}", incoming.local_addr().unwrap());
        let mut server = Server::builder().concurrency_limit_per_connection(256).timeout(Duration::from_secs(1));
        server.add_service(health).serve_with_incoming(incoming).await.unwrap();
    })
}

async fn drive(stack: &str, tasks: usize, address: &str) -> f64 {
    if stack != "tonic" {
        let client = worker(stack).client(address);
        store::ask(&client, Command::Put { key: KEY, value: "red" }).await.unwrap();
        let get = async |client: &mut Client| {
            assert_eq!(store::ask(client, Command::Get { key: KEY }).await.unwrap().as_deref(), Some("red"));
        };
        return rate(vec![client; tasks], get).await;
    }
    let channel =
        Endpoint::from_shared(format!("http://{address}")).unwrap().tcp_nodelay(true).connect().await.unwrap();
    let check = async |client: &mut HealthClient<Channel>| {
        assert_eq!(client.check(HealthCheckRequest { service: KEY.into() }).await.unwrap().get_ref().status, 1);
    };
    rate(vec![HealthClient::new(channel); tasks], check).await
}
