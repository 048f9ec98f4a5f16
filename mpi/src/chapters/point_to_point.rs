//! Point-to-point communication: sends, receives and probes. `completion` has the rest of the chapter.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tagwire::internals::{Ending, SendMode, Transfer};
use tagwire::{Source, TagFilter};

use super::check_tag;
use crate::abi::{self, Status};
use crate::datatype::Type;
use crate::edge::{Address, Buffer, ConstAddress, Count, In, InOut, Out, StatusOut};
use crate::error::Result;
use crate::objects::buffered::{self, SendBuffer};
use crate::objects::comm::Comm;
use crate::objects::handle::{Handle, Table};
use crate::objects::request::{Form, RecvForm, RequestHandle, SendForm, StatusForm};
use crate::operation::{Operation, Purpose};
use crate::{burst, progress};

/// Where a send goes, as tagwire names it.
#[inline(always)]
fn destination(comm: &Comm, dest: i32, tag: i32) -> Result<(Option<usize>, u64)> {
    Ok((comm.peer(dest)?, Purpose::Program.tag(check_tag(tag)?)))
}

/// What a receive asks for, as tagwire names it.
#[inline(always)]
fn wanted(comm: &Comm, source: i32, tag: i32) -> Result<(Option<Source>, TagFilter)> {
    let tag =
        if tag == abi::ANY_TAG { Purpose::Program.any_tag() } else { Purpose::Program.tag(check_tag(tag)?).into() };
    Ok((comm.source(source)?, tag))
}

#[inline(always)]
fn send_in_mode(mode: SendMode, buffer: Buffer, dest: i32, tag: i32, comm: Comm, form: Form) -> Result<()> {
    let (to, tag) = destination(&comm, dest, tag)?;
    let may_gather = matches!((&form, mode), (Form::Immediate(_), SendMode::Standard));
    let gathers = may_gather && to.is_some_and(burst::count_send);
    let mode = if gathers { SendMode::Gathered } else { mode };
    let started = form.run(
        comm,
        #[inline(always)]
        move |comm| Operation::send(comm, to, tag, buffer.outgoing()?, mode),
    );
    if gathers {
        burst::note_gathered();
    }
    started
}

#[inline(always)]
pub fn send(
    buf: ConstAddress,
    count: Count,
    datatype: Type,
    dest: i32,
    tag: i32,
    comm: Comm,
    form: SendForm,
) -> Result<()> {
    send_in_mode(SendMode::Standard, Buffer::new(buf, count, datatype)?, dest, tag, comm, form)
}

pub fn ssend(
    buf: ConstAddress,
    count: Count,
    datatype: Type,
    dest: i32,
    tag: i32,
    comm: Comm,
    form: SendForm,
) -> Result<()> {
    send_in_mode(SendMode::Synchronous, Buffer::new(buf, count, datatype)?, dest, tag, comm, form)
}

/// It gains nothing from knowing that the receive is posted.
pub fn rsend(
    buf: ConstAddress,
    count: Count,
    datatype: Type,
    dest: i32,
    tag: i32,
    comm: Comm,
    form: SendForm,
) -> Result<()> {
    send(buf, count, datatype, dest, tag, comm, form)
}

pub fn bsend(
    buf: ConstAddress,
    count: Count,
    datatype: Type,
    dest: i32,
    tag: i32,
    comm: Comm,
    form: SendForm,
) -> Result<()> {
    let (buffer, (to, tag)) = (Buffer::new(buf, count, datatype)?, destination(&comm, dest, tag)?);
    form.run(comm, move |comm| {
        to.map_or(Ok(()), |to| buffered::send(comm, to, tag, &buffer)).map(|()| Operation::EMPTY)
    })
}

fn detach(place: &SendBuffer, buffer_addr: Out<Address>, size: Out<Count>) -> Result<()> {
    let (start, len) = place.detach()?;
    buffer_addr.set(start).and(size.set(len as i64))
}

pub fn buffer_attach(buffer: Address, size: Count) -> Result<()> {
    buffered::OF_PROCESS.attach(buffer, size)
}

pub fn buffer_detach(buffer_addr: Out<Address>, size: Out<Count>) -> Result<()> {
    detach(&buffered::OF_PROCESS, buffer_addr, size)
}

pub fn buffer_flush() -> Result<()> {
    buffered::OF_PROCESS.flush().wait().map(drop)
}

pub fn buffer_iflush(request: Out<RequestHandle>) -> Result<()> {
    Form::Immediate(request).follow(buffered::OF_PROCESS.flush())
}

pub fn comm_attach_buffer(comm: Comm, buffer: Address, size: Count) -> Result<()> {
    comm.send_buffer.attach(buffer, size)
}

pub fn comm_detach_buffer(comm: Comm, buffer_addr: Out<Address>, size: Out<Count>) -> Result<()> {
    detach(&comm.send_buffer, buffer_addr, size)
}

pub fn comm_flush_buffer(comm: Comm) -> Result<()> {
    comm.send_buffer.flush().wait().map(drop)
}

pub fn comm_iflush_buffer(comm: Comm, request: Out<RequestHandle>) -> Result<()> {
    Form::Immediate(request).follow(comm.send_buffer.flush())
}

#[inline(always)]
pub fn recv(
    buf: Address,
    count: Count,
    datatype: Type,
    source: i32,
    tag: i32,
    comm: Comm,
    form: RecvForm,
) -> Result<()> {
    let (buffer, (from, tag)) = (Buffer::new(buf, count, datatype)?, wanted(&comm, source, tag)?);
    form.run(
        comm,
        #[inline(always)]
        move |comm| Operation::receive(comm, from, tag, &buffer),
    )
}

pub fn sendrecv(
    sendbuf: ConstAddress,
    sendcount: Count,
    sendtype: Type,
    dest: i32,
    sendtag: i32,
    recvbuf: Address,
    recvcount: Count,
    recvtype: Type,
    source: i32,
    recvtag: i32,
    comm: Comm,
    form: StatusForm,
) -> Result<()> {
    let (outgoing, room) = (Buffer::new(sendbuf, sendcount, sendtype)?, Buffer::new(recvbuf, recvcount, recvtype)?);
    let ((to, tag), (from, filter)) = (destination(&comm, dest, sendtag)?, wanted(&comm, source, recvtag)?);
    // What is sent from the very buffer that receives must be copied first.
    let memory = if sendbuf == recvbuf { outgoing.packed()?.into() } else { outgoing.outgoing()? };
    let receive = Operation::receive(&comm, from, filter, &room)?;
    form.follow(Operation::all([Ok(receive), Operation::send(&comm, to, tag, memory, SendMode::Standard)])?)
}

pub fn sendrecv_replace(
    buf: Address,
    count: Count,
    datatype: Type,
    dest: i32,
    sendtag: i32,
    source: i32,
    recvtag: i32,
    comm: Comm,
    form: StatusForm,
) -> Result<()> {
    sendrecv(buf, count, datatype.clone(), dest, sendtag, buf, count, datatype, source, recvtag, comm, form)
}

pub fn get_count(status: In<Status>, datatype: Type, count: Out<Count>) -> Result<()> {
    let (bytes, size) = (status.at(0)?.get().bytes(), datatype.shape.size());
    count.set(if bytes.is_multiple_of(size) { (bytes / size.max(1)) as i64 } else { abi::UNDEFINED.into() })
}

/// Whether a probe waits for a message.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Patience {
    Wait,
    Test,
}

/// The status of the first matching message, which with `new_tag` is reserved.
fn find(comm: &Comm, source: i32, tag: i32, new_tag: Option<u64>, patience: Patience) -> Result<Option<Status>> {
    let (group, (from, tag)) = (comm.group()?, wanted(comm, source, tag)?);
    let Some(from) = from else { return Ok(Some(Status::NO_PROCESS)) };
    let mut probe = Transfer::probe(group, from, tag, new_tag);
    if patience == Patience::Test && progress::test(|| probe.unfinished(group).is_none().then_some(()))?.is_none() {
        probe.cancel(group);
    }
    let ending = progress::wait(|cx| probe.poll(group, cx))?;
    Ok(if let Ending::Matched(envelope) = ending { Some(comm.status_of(envelope)) } else { None })
}

pub fn probe(source: i32, tag: i32, comm: Comm, status: StatusOut) -> Result<()> {
    find(&comm, source, tag, None, Patience::Wait)?.map_or(Ok(()), |found| status.report(Ok(found)))
}

pub fn iprobe(source: i32, tag: i32, comm: Comm, flag: Out<bool>, status: StatusOut) -> Result<()> {
    let found = find(&comm, source, tag, None, Patience::Test)?;
    flag.set(found.is_some()).and(found.map_or(Ok(()), |found| status.report(Ok(found))))
}

/// A message that a matched probe has reserved, by giving it a tag of its own.
pub struct Message {
    comm: Comm,
    status: Status,
    new_tag: u64,
}

type MessageHandle = Handle<Message>;

static MESSAGES: Table<Message> = Table::new(abi::prefix::MESSAGE, "message", abi::ERR_REQUEST);

/// Says whether there was a message.
fn reserve(
    comm: Comm,
    source: i32,
    tag: i32,
    out: Out<MessageHandle>,
    status: StatusOut,
    patience: Patience,
) -> Result<bool> {
    static SERIAL: AtomicU32 = AtomicU32::new(0);
    let new_tag = Purpose::Reserved.tag(SERIAL.fetch_add(1, Relaxed));
    let Some(found) = find(&comm, source, tag, Some(new_tag), patience)? else {
        return out.set(Handle::new(abi::MESSAGE_NULL)).map(|()| false);
    };
    out.set(Handle::new(match source {
        abi::PROC_NULL => abi::MESSAGE_NO_PROC,
        _ => MESSAGES.insert(Message { comm, status: found, new_tag })?,
    }))?;
    status.report(Ok(found)).map(|()| true)
}

pub fn mprobe(source: i32, tag: i32, comm: Comm, message: Out<MessageHandle>, status: StatusOut) -> Result<()> {
    reserve(comm, source, tag, message, status, Patience::Wait).map(drop)
}

pub fn improbe(
    source: i32,
    tag: i32,
    comm: Comm,
    flag: Out<bool>,
    message: Out<MessageHandle>,
    status: StatusOut,
) -> Result<()> {
    flag.set(reserve(comm, source, tag, message, status, Patience::Test)?)
}

pub fn mrecv(
    buf: Address,
    count: Count,
    datatype: Type,
    message: InOut<MessageHandle>,
    form: StatusForm,
) -> Result<()> {
    let (buffer, handle) = (Buffer::new(buf, count, datatype)?, message.get().0);
    let mut receive = Operation::Ended(Ok(Status::NO_PROCESS));
    if handle != abi::MESSAGE_NO_PROC {
        let Message { comm, status, new_tag } = MESSAGES.remove(handle)?;
        receive = Operation::receive(&comm, comm.source(status.source)?, new_tag.into(), &buffer)?;
        if let Operation::Receive(.., reported_tag) = &mut receive {
            *reported_tag = Some(status.tag);
        }
    }
    message.set(Handle::new(abi::MESSAGE_NULL))?;
    form.follow(receive)
}
