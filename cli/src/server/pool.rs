//! The server's sessions. One is in memory only while it has work or is being asked something.

use std::collections::{BTreeSet, HashMap};
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use oncely_engine::{Header, Listing, Lull, Millis, Status, Store, Uuid};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};

use super::problem::Problem;
use crate::args::Launch;
use crate::config::Home;
use crate::controller::{Controller, Standing, Target, refuse_sub_agent};
use crate::{Error, Result, text};

/// The wall clock may be set, or the machine may sleep.
const CLOCK_CHECK: Millis = 60_000;

pub(super) struct Pool {
    pub home: Home,
    pub store: Store,
    flags: Launch,
    max_sessions: usize,
    room: Arc<Semaphore>,
    slots: Mutex<HashMap<Uuid, Weak<Slot>>>,
    alarms: Mutex<BTreeSet<(Millis, Uuid)>>,
    alarm_set: Notify,
    /// Why each of these runs cannot go on.
    stuck: Mutex<HashMap<Uuid, String>>,
    store_failed: Notify,
}

/// A session that is awake, or that somebody is watching.
#[derive(Default)]
pub(super) struct Slot {
    pub awake: watch::Sender<Option<Controller>>,
    /// Held while it wakes or falls asleep.
    turn: tokio::sync::Mutex<()>,
    /// Each lease is a receiver.
    leases: watch::Sender<()>,
    leases_given: AtomicU64,
}

/// Keeps a session awake.
pub(super) struct Lease(Controller, #[expect(dead_code, reason = "it only counts")] watch::Receiver<()>);

impl Deref for Lease {
    type Target = Controller;

    fn deref(&self) -> &Controller {
        &self.0
    }
}

impl Pool {
    /// Sets everything that is unfinished going.
    pub(super) async fn start(home: Home, store: Store, flags: Launch, max_sessions: usize) -> Result<Arc<Self>> {
        crate::assemble::check(&home, &flags).await?;
        let listings = Listing::all(&store)?;
        let due = listings.iter().filter(|listing| listing.is_unfinished() && !listing.header.is_sub_agent_in(&store));
        let alarms = Mutex::new(due.map(|listing| (0, listing.header.id)).collect());
        let (room, (slots, alarm_set, stuck, store_failed)) =
            (Arc::new(Semaphore::new(max_sessions)), Default::default());
        let pool =
            Arc::new(Self { home, store, flags, max_sessions, room, slots, alarms, alarm_set, stuck, store_failed });
        tokio::spawn(pool.clone().ring_alarms());
        Ok(pool)
    }

    pub(super) fn awake(&self) -> usize {
        self.max_sessions - self.room.available_permits()
    }

    pub(super) fn why_stuck(&self, id: Uuid) -> Option<String> {
        self.stuck.lock().unwrap().get(&id).cloned()
    }

    pub(super) fn slot(&self, id: Uuid) -> Arc<Slot> {
        let mut slots = self.slots.lock().unwrap();
        slots.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| {
            // Only when the map is about to grow, so that the cost is constant.
            if slots.len() == slots.capacity() {
                slots.retain(|_, slot| slot.strong_count() > 0);
            }
            let slot = Arc::default();
            slots.insert(id, Arc::downgrade(&slot));
            slot
        })
    }

    pub(super) fn listing(&self, id: Uuid) -> Result<Listing, Problem> {
        Listing::of(&self.store, id)?.ok_or_else(Problem::no_session)
    }

    /// Waits until the session's run has ended or is held, without keeping it awake.
    pub(super) async fn until_at_rest(&self, id: Uuid) {
        let slot = self.slot(id);
        let mut awake = slot.awake.subscribe();
        while self.listing(id).is_ok_and(|listing| listing.is_unfinished()) && self.why_stuck(id).is_none() {
            let session = awake.borrow_and_update().as_ref().map(Controller::session);
            if let Some(session) = session
                && session.rest().await.is_ok_and(|rest| matches!(rest.status, Status::Held(_) | Status::Ended(_)))
            {
                return;
            }
            awake.changed().await.ok();
        }
    }

    /// Wakes the session, or makes it, unless the server is full.
    pub(super) async fn lease(self: &Arc<Self>, header: Header) -> Result<Lease, Problem> {
        // A task of its own, so that a client that goes away cannot leave a session half awake.
        let leased = tokio::spawn(self.clone().lease_with(header, None)).await;
        leased.map_err(|error| Error::Failed(error.to_string()))?
    }

    async fn lease_with(self: Arc<Self>, header: Header, room: Option<OwnedSemaphorePermit>) -> Result<Lease, Problem> {
        let (slot, id) = (self.slot(header.id), header.id);
        let _turn = slot.turn.lock().await;
        // In this order, `tend` cannot see the count and miss the lease.
        let (held, _) = (slot.leases.subscribe(), slot.leases_given.fetch_add(1, SeqCst));
        if let Some(controller) = &*slot.awake.borrow() {
            return Ok(Lease(controller.clone(), held));
        }
        refuse_sub_agent(&header, &self.store)?;
        let room = room.or_else(|| self.room.clone().try_acquire_owned().ok());
        let room = room.ok_or_else(|| Problem::full(self.max_sessions))?;
        let controller = Controller::open(self.home.clone(), Target::Guest(self.store.clone(), header), None).await?;
        let (standing, lease) = (controller.standing().await?, Lease(controller.clone(), held));
        self.stuck.lock().unwrap().remove(&id);
        let stuck = controller.wake(&self.flags).await.err().map(|error| error.to_string());
        slot.awake.send_replace(Some(controller.clone()));
        tokio::spawn(self.clone().tend(slot.clone(), controller, standing, stuck, room));
        Ok(lease)
    }

    /// Puts the session to sleep at its first lull.
    async fn tend(
        self: Arc<Self>,
        slot: Arc<Slot>,
        controller: Controller,
        mut standing: Standing,
        stuck: Option<String>,
        _room: OwnedSemaphorePermit,
    ) {
        let (lull, _turn) = loop {
            let given = slot.leases_given.load(SeqCst);
            slot.leases.closed().await;
            let lull = controller.session().lull().await;
            controller.announce(&mut standing).await.ok();
            let turn = slot.turn.lock().await;
            if lull.is_err() || (slot.leases_given.load(SeqCst) == given && slot.leases.is_closed()) {
                break (lull, turn);
            }
        };
        controller.close().await;
        let id = controller.header().id;
        if let Ok(Lull::Until(time)) = lull {
            self.alarms.lock().unwrap().insert((time, id));
            self.alarm_set.notify_one();
        }
        self.note_trouble(id, stuck.filter(|_| controller.assembly().is_none()));
        slot.awake.send_replace(None);
    }

    fn note_trouble(&self, id: Uuid, why: Option<String>) {
        if self.store.refusal().is_some() {
            self.store_failed.notify_one();
        } else if let Some(why) = why.filter(|_| self.listing(id).is_ok_and(|listing| listing.is_unfinished())) {
            text::say(format_args!("session {} cannot go on: {why}", text::short(id)));
            self.stuck.lock().unwrap().insert(id, why);
        }
    }

    /// Wakes each session whose time has come, as soon as there is room for it.
    async fn ring_alarms(self: Arc<Self>) {
        loop {
            let next = self.alarms.lock().unwrap().first().copied();
            let left = next.map_or(CLOCK_CHECK, |(time, _)| time.saturating_sub(text::now()).min(CLOCK_CHECK));
            let Some(alarm @ (_, id)) = next.filter(|_| left == 0) else {
                tokio::time::timeout(Duration::from_millis(left), self.alarm_set.notified()).await.ok();
                continue;
            };
            self.alarms.lock().unwrap().remove(&alarm);
            let (Ok(room), pool) = (self.room.clone().acquire_owned().await, self.clone()) else { return };
            tokio::spawn(async move {
                let woken = async { pool.clone().lease_with(pool.listing(id)?.header, Some(room)).await }.await;
                pool.note_trouble(id, woken.err().map(|problem| problem.error.to_string()));
            });
        }
    }

    /// Waits until the store takes no more commits.
    pub(super) async fn broken(&self) -> Error {
        self.store_failed.notified().await;
        self.store.refusal().expect("that is what was notified").into()
    }

    /// Suspends every run and lets go of the store.
    pub(super) async fn close(&self) {
        self.room.close();
        let slots: Vec<_> = self.slots.lock().unwrap().values().filter_map(Weak::upgrade).collect();
        let close = |slot: Arc<Slot>| async move {
            let _turn = slot.turn.lock().await;
            if let Some(controller) = slot.awake.send_replace(None) {
                controller.close().await;
            }
        };
        futures_util::future::join_all(slots.into_iter().map(close)).await;
        self.store.close();
    }
}
