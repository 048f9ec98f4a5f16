//! External interfaces: generalized requests, and the statuses that they fill.

use super::count_of;
use crate::abi::Status;
use crate::datatype::Type;
use crate::edge::{
    Address, CancelFunction, Count, FreeFunction, In, InOut, Language, LargeCount, Out, QueryFunction, RequestCallbacks,
};
use crate::error::Result;
use crate::objects::generalized::Generalized;
use crate::objects::request::{self, RequestHandle};

pub fn grequest_start(
    query_fn: QueryFunction,
    free_fn: FreeFunction,
    cancel_fn: CancelFunction,
    extra_state: Address,
    request: Out<RequestHandle>,
) -> Result<()> {
    let callbacks = RequestCallbacks {
        query: query_fn,
        free: free_fn,
        cancel: cancel_fn,
        state: extra_state,
        language: Language::C,
    };
    request.set(request::start_generalized(Generalized::new(callbacks))?)
}

pub fn grequest_complete(request: RequestHandle) -> Result<()> {
    request.complete_generalized()
}

pub fn status_set_elements(status: InOut<Status>, datatype: Type, count: Count) -> Result<()> {
    let bytes = datatype.shape.signature().bytes_of(count_of(count)? as u64);
    let bytes = bytes.ok_or_else(|| error!(ERR_COUNT, "no message of this datatype has {count} elements"))?;
    status.set(status.get().with_bytes(bytes))
}

pub fn status_set_elements_x(status: InOut<Status>, datatype: Type, count: LargeCount) -> Result<()> {
    status_set_elements(status, datatype, count)
}

pub fn status_set_cancelled(status: InOut<Status>, flag: bool) -> Result<()> {
    status.set(status.get().with_cancelled(flag))
}

pub fn status_get_source(status: In<Status>, source: Out<i32>) -> Result<()> {
    source.set(status.at(0)?.get().source)
}

pub fn status_set_source(status: InOut<Status>, source: i32) -> Result<()> {
    status.update(|status| status.source = source)
}

pub fn status_get_tag(status: In<Status>, tag: Out<i32>) -> Result<()> {
    tag.set(status.at(0)?.get().tag)
}

pub fn status_set_tag(status: InOut<Status>, tag: i32) -> Result<()> {
    status.update(|status| status.tag = tag)
}

pub fn status_get_error(status: In<Status>, error: Out<i32>) -> Result<()> {
    error.set(status.at(0)?.get().error)
}

pub fn status_set_error(status: InOut<Status>, error: i32) -> Result<()> {
    status.update(|status| status.error = error)
}
