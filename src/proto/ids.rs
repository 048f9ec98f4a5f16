//! The names by which the engine's parts, and its callers, refer to things.

slotmap::new_key_type! {
    /// A send that did not end within its call.
    pub struct SendId;
    /// A receive or a probe.
    pub struct RecvId;
    /// An incoming message that could not be delivered on the spot.
    pub struct MessageId;
    /// The queues for one sender in one context.
    pub struct InboxId;
    /// A group, until its last handle is released and its close has ended.
    pub struct GroupId;
    /// The caller's own name for whoever waits for an operation. The engine only hands it back.
    pub struct WaiterId;
}

macro_rules! index_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u32);

        impl $name {
            #[inline]
            pub const fn new(index: usize) -> $name {
                $name(index as u32)
            }

            #[inline]
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

index_type! {
    /// A connection, and its link. The number is used again once the connection is forgotten.
    ConnId
}

index_type! {
    /// A context: a space of tags whose messages never match another's receives.
    ContextId
}

/// Where a message goes, or may come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub context: ContextId,
    /// A rank in a group's context, and a connection's index in a context of the peers. `None` is any source.
    pub member: Option<usize>,
}

/// Something that a user can close.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Endpoint {
    Peer(ConnId),
    Group(GroupId),
}
