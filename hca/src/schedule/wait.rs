//! Queues of waiting futures. Each future holds its own entry, so a queue has no limit and needs no
//! memory.

use core::cell::{Cell, RefCell};
use core::fmt;
use core::marker::PhantomPinned;
use core::pin::Pin;
use core::task::Waker;

use intrusive_collections::{
    KeyAdapter, LinkedList, LinkedListLink, RBTree, RBTreeLink, UnsafeRef, intrusive_adapter,
};

use crate::Instant;

/// A future's place in a queue, and its waker for as long as it has one.
pub(super) struct Entry<L, K> {
    link: L,
    key: K,
    waker: Cell<Option<Waker>>,
    _pinned: PhantomPinned,
}

impl<L, K> Entry<L, K> {
    /// For an entry that has been unlinked. A waker may run any code, so no queue may be borrowed.
    #[inline]
    fn wake(&self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

type Arrival = Entry<LinkedListLink, ()>;
type Timer = Entry<RBTreeLink, Instant>;

intrusive_adapter!(ByArrival = UnsafeRef<Arrival>: Arrival { link => LinkedListLink });
intrusive_adapter!(ByDue = UnsafeRef<Timer>: Timer { link => RBTreeLink });

impl KeyAdapter<'_> for ByDue {
    type Key = Instant;

    fn get_key(&self, timer: &Timer) -> Instant {
        timer.key
    }
}

pub(super) trait Queue {
    type Link: Default;
    type Key: Copy;

    fn link(&self, entry: UnsafeRef<Entry<Self::Link, Self::Key>>);

    /// # Safety
    /// `entry` must be in this queue.
    unsafe fn unlink(&self, entry: &Entry<Self::Link, Self::Key>);
}

/// The futures that wait for one thing to change, in the order of their arrival. See
/// [`Task::wait`](super::Task::wait).
#[derive(Default)]
pub struct WaitQueue(RefCell<LinkedList<ByArrival>>);

impl WaitQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// Wakes the future that has waited longest. False if there is none.
    pub fn wake_one(&self) -> bool {
        let first = self.0.borrow_mut().pop_front();
        first.map(|entry| entry.wake()).is_some()
    }

    #[inline]
    pub fn wake_all(&self) {
        while !self.is_empty() {
            self.wake_one();
        }
    }
}

impl Queue for WaitQueue {
    type Link = LinkedListLink;
    type Key = ();

    #[inline]
    fn link(&self, entry: UnsafeRef<Arrival>) {
        self.0.borrow_mut().push_back(entry);
    }

    unsafe fn unlink(&self, entry: &Arrival) {
        // SAFETY: passed on to the caller.
        unsafe { self.0.borrow_mut().cursor_mut_from_ptr(entry).remove() };
    }
}

impl fmt::Debug for WaitQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitQueue").finish_non_exhaustive()
    }
}

/// The futures that wait for a moment, in the order of those.
pub(super) struct TimerQueue {
    tree: RefCell<RBTree<ByDue>>,
    /// The earliest, which is all that most rounds look at.
    first: Cell<Instant>,
}

impl TimerQueue {
    pub fn new() -> Self {
        Self {
            tree: RefCell::default(),
            first: Cell::new(Instant::NEVER),
        }
    }

    /// [`Instant::NEVER`] for none.
    #[inline]
    pub fn first_due(&self) -> Instant {
        self.first.get()
    }

    #[inline]
    pub fn wake_due(&self, now: Instant) {
        while self.first_due() <= now && self.wake_first() {}
    }

    fn wake_first(&self) -> bool {
        let first = self.change(|tree| tree.front_mut().remove());
        first.map(|timer| timer.wake()).is_some()
    }

    fn change<T>(&self, change: impl FnOnce(&mut RBTree<ByDue>) -> T) -> T {
        let tree = &mut *self.tree.borrow_mut();
        let outcome = change(tree);
        (self.first).set(tree.front().get().map_or(Instant::NEVER, |timer| timer.key));
        outcome
    }
}

impl Queue for TimerQueue {
    type Link = RBTreeLink;
    type Key = Instant;

    fn link(&self, timer: UnsafeRef<Timer>) {
        self.change(|tree| _ = tree.insert(timer));
    }

    unsafe fn unlink(&self, timer: &Timer) {
        // SAFETY: passed on to the caller.
        self.change(|tree| unsafe { tree.cursor_mut_from_ptr(timer) }.remove());
    }
}

impl fmt::Debug for TimerQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TimerQueue").finish_non_exhaustive()
    }
}

/// One future's entry in a queue. Waking it or dropping it takes it out.
pub(super) struct Waiter<'q, Q: Queue = WaitQueue> {
    queue: &'q Q,
    entry: Entry<Q::Link, Q::Key>,
}

impl<'q, Q: Queue> Waiter<'q, Q> {
    #[inline]
    pub fn new(queue: &'q Q, key: Q::Key) -> Self {
        let entry = Entry {
            link: Default::default(),
            key,
            waker: Cell::new(None),
            _pinned: PhantomPinned,
        };
        Self { queue, entry }
    }

    pub fn key(&self) -> Q::Key {
        self.entry.key
    }

    pub fn is_for(&self, queue: &Q) -> bool {
        core::ptr::eq(self.queue, queue)
    }

    #[inline]
    pub fn is_queued(&self) -> bool {
        let waker = self.entry.waker.take();
        let is_queued = waker.is_some();
        self.entry.waker.set(waker);
        is_queued
    }

    /// Joins the queue, or keeps its position there, with the latest waker.
    pub fn enqueue(self: Pin<&Self>, waker: &Waker) {
        // Cloning or dropping a waker may run any code, so neither comes between the entry's
        // getting a waker and its being linked.
        if self.entry.waker.replace(Some(waker.clone())).is_none() {
            // SAFETY: the entry is pinned, so its memory stays valid until `drop`, which takes it
            // out. If it is leaked, its memory stays valid for good, and no other entry points to
            // the queue itself. It is only ever reached by shared reference, on this thread.
            self.queue.link(unsafe { UnsafeRef::from_raw(&self.entry) });
        }
    }

    #[inline]
    pub fn leave(&self) {
        if let Some(_waker) = self.entry.waker.take() {
            // SAFETY: an entry has a waker only while it is linked, and `enqueue` links it to no
            // other queue.
            unsafe { self.queue.unlink(&self.entry) };
        }
    }
}

impl<Q: Queue> Drop for Waiter<'_, Q> {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}
