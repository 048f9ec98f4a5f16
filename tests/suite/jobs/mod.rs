//! What a job's ranks can do beyond messages and collectives: records, scopes, calls, windows, recovery, and finding a hang.

mod calls;
mod hangs;
mod kills;
mod records;
mod recovery;
mod rejoin;
mod scopes;
mod windows;
