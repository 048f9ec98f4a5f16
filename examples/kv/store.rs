//! The service: typed requests, one map, and tower's time-out and concurrency limit in front of it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tagwire::{Client, Request};
use tower::{BoxError, Service, ServiceBuilder};

/// The one method. What is asked for is in the payload.
const METHOD: u64 = 1;
/// The code of the error for a request that cannot be decoded.
const MALFORMED: u32 = 400;

#[derive(Debug, Serialize, Deserialize)]
pub enum Command<'a> {
    Get { key: &'a str },
    Put { key: &'a str, value: &'a str },
}

pub type Map = Arc<Mutex<HashMap<String, String>>>;

/// Answers each command with the value that its key had. Clones share the map and the limit.
pub fn service(map: Map) -> impl Service<Request, Response = (), Error = BoxError, Future: Send> + Clone + Send {
    let layers = ServiceBuilder::new().concurrency_limit(256).timeout(Duration::from_secs(1));
    layers.service_fn(move |request| answer(request, map.clone()))
}

async fn answer(request: Request, map: Map) -> Result<(), BoxError> {
    let reply = match postcard::from_bytes(&request) {
        Ok(Command::Get { key }) => postcard::to_stdvec(&map.lock().unwrap().get(key))?,
        Ok(Command::Put { key, value }) => postcard::to_stdvec(&map.lock().unwrap().insert(key.into(), value.into()))?,
        Err(error) => return Ok(request.fail(MALFORMED, &format!("not a command: {error}")).await?),
    };
    Ok(request.reply(reply).await?)
}

/// The client's side.
pub async fn ask(client: &Client, command: Command<'_>) -> Result<Option<String>, BoxError> {
    Ok(postcard::from_bytes(&client.call(METHOD, postcard::to_stdvec(&command)?).await?)?)
}
