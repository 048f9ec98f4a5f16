//! Which of a region's blocks other processes are looking at.
//!
//! Each loan has a flag of its own in the region's header. The owner sets it, and the borrower clears it when it drops
//! its view. So one block can be with any number of borrowers.

use std::sync::Weak;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use foldhash::HashMap;

/// The most loans that a region can have at once.
pub const MAX_LOANS: usize = 4096;

pub type Flags = [AtomicU32; MAX_LOANS];

/// Names a loan. Its flag may come to serve another.
#[derive(Clone, Copy, Debug)]
pub struct LoanId {
    block: usize,
    serial: u64,
}

#[derive(Debug)]
struct Loan {
    serial: u64,
    flag: usize,
    /// Lives for as long as the connection that it was made on.
    connection: Weak<()>,
}

/// Who has a block, apart from its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Borrowers {
    None,
    /// At least one is still connected.
    Connected,
    /// Their connections are gone, so the block may never come back.
    Lost,
}

#[derive(Debug, Default)]
pub struct Loans {
    /// The blocks whose bytes no longer change, and which so may be lent.
    sealed: HashMap<usize, Vec<Loan>>,
    free_flags: Vec<usize>,
    /// Flags from here on have never been used.
    used_flags: usize,
    serial: u64,
}

impl Loans {
    pub fn seal(&mut self, block: usize) {
        self.sealed.entry(block).or_default();
    }

    pub fn is_sealed(&self, block: usize) -> bool {
        self.sealed.contains_key(&block)
    }

    /// Lets a block that nobody has be written again.
    pub fn unseal(&mut self, block: usize) {
        self.sealed.remove(&block);
    }

    /// Lends a sealed block, and returns the loan with its flag; `None` if all flags are taken.
    pub fn lend(&mut self, flags: &Flags, block: usize, connection: Weak<()>) -> Option<(LoanId, usize)> {
        self.borrowers(flags, block);
        if self.free_flags.is_empty() && self.used_flags == MAX_LOANS {
            self.sealed.values_mut().for_each(|loans| end_returned(loans, flags, &mut self.free_flags));
        }
        let loans = self.sealed.get_mut(&block)?;
        let flag = self.free_flags.pop().or(Some(self.used_flags).filter(|&fresh| fresh < MAX_LOANS))?;
        (self.used_flags, self.serial) = (self.used_flags.max(flag + 1), self.serial + 1);
        // The frame that names the flag publishes this.
        flags[flag].store(1, Relaxed);
        loans.push(Loan { serial: self.serial, flag, connection });
        Some((LoanId { block, serial: self.serial }, flag))
    }

    /// The borrower has made no view after all.
    pub fn recall(&mut self, flags: &Flags, LoanId { block, serial }: LoanId) {
        let loan = self.sealed.get(&block).and_then(|loans| loans.iter().find(|loan| loan.serial == serial));
        loan.into_iter().for_each(|loan| flags[loan.flag].store(0, Relaxed));
    }

    pub fn borrowers(&mut self, flags: &Flags, block: usize) -> Borrowers {
        let Some(loans) = self.sealed.get_mut(&block) else { return Borrowers::None };
        end_returned(loans, flags, &mut self.free_flags);
        match loans.iter().any(|loan| loan.connection.strong_count() > 0) {
            _ if loans.is_empty() => Borrowers::None,
            true => Borrowers::Connected,
            false => Borrowers::Lost,
        }
    }

    /// How many blocks have a loan that has outlived its connection.
    pub fn stranded_blocks(&self, flags: &Flags) -> usize {
        let is_lost = |loan: &Loan| loan.connection.strong_count() == 0 && flags[loan.flag].load(Relaxed) != 0;
        self.sealed.values().filter(|loans| loans.iter().any(is_lost)).count()
    }
}

fn end_returned(loans: &mut Vec<Loan>, flags: &Flags, free_flags: &mut Vec<usize>) {
    // Pairs with the release in `View::drop`: the borrower's reads are over before we write.
    free_flags.extend(loans.extract_if(.., |loan| flags[loan.flag].load(Acquire) == 0).map(|loan| loan.flag));
}
