//! One tool of each effect class, acting on the simulated world.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use oncely_tools::{BoxFuture, Call, Effect, Evidence, FnTool, Output, Prepared, Spec, Tool};

use super::world::{Command, EFFECTFUL_TOOLS, Job, KEY_LIFETIME, Receipt, Shared, TICK, dawdle};

pub(super) fn all(world: &Shared) -> Vec<Arc<dyn Tool>> {
    let effects = [Effect::Opaque, Effect::Keyed { lifetime: KEY_LIFETIME }, Effect::Checkable, Effect::Supervised];
    let tool = |(name, effect): (&str, Effect)| {
        let (independent, inspectable) = (matches!(effect, Effect::Keyed { .. }), effect == Effect::Supervised);
        let spec = Spec {
            name: name.into(),
            description: String::new(),
            parameters: "{}".into(),
            effect,
            independent,
            inspectable,
        };
        Arc::new(Simulated { spec, world: world.clone() }) as Arc<dyn Tool>
    };
    EFFECTFUL_TOOLS
        .into_iter()
        .zip(effects)
        .chain([("look", Effect::ReadOnly)])
        .map(tool)
        .chain([stepwise(world.clone())])
        .collect()
}

/// The real steps, of which the second has the effect.
fn stepwise(world: Shared) -> Arc<dyn Tool> {
    let run = move |_: serde_json::Value, call: Call| {
        let (world, job) = (world.clone(), call.parse::<Job>().expect("our own arguments"));
        async move {
            call.repeatable_step("plan", |_| dawdle(&world, 1).map(Ok)).await?;
            let act = |key| {
                world.lock().unwrap().apply(job, key);
                dawdle(&world, 2).map(|()| Ok(job.receipt()))
            };
            call.step("act", act).await
        }
    };
    Arc::new(FnTool::new("stepwise", "", run).effect(Effect::Stepwise))
}

struct Simulated {
    spec: Spec,
    world: Shared,
}

/// The engine's line to an armed command. Losing it before "go" means that the command never starts.
struct Line(Shared, [u8; 16]);

impl Drop for Line {
    fn drop(&mut self) {
        if let Some(command @ Command::Armed) = self.0.lock().unwrap().commands.get_mut(&self.1) {
            *command = Command::Ended(Receipt::NeverStarted);
        }
    }
}

fn done(job: Job) -> Evidence {
    Evidence::Finished(Output::text(job.receipt()))
}

impl Tool for Simulated {
    fn spec(&self) -> &Spec {
        &self.spec
    }

    fn prepare(&self, call: Call) -> BoxFuture<'_, Result<Prepared, Output>> {
        Box::pin(async move {
            let (world, effect, job) = (self.world.clone(), self.spec.effect, call.parse::<Job>()?);
            let line = (effect == Effect::Supervised).then(|| Line(world.clone(), call.nonce.0));
            // Arming again under an old nonce leaves its receipt in place, as a real spool would.
            if line.is_some() {
                world.lock().unwrap().commands.entry(call.nonce.0).or_insert(Command::Armed);
            }
            dawdle(&world, 1).await;
            Ok(Prepared::new(async move {
                dawdle(&world, 1).await;
                let evidence = act(&world, effect, job, &call);
                drop(line);
                dawdle(&world, 2).await;
                if evidence == Evidence::Running { attend(&world, job, &call).await } else { evidence }
            }))
        })
    }

    fn inspect(&self, call: Call, _: Bytes) -> BoxFuture<'_, Evidence> {
        Box::pin(async move {
            dawdle(&self.world, 2).await;
            let job = call.parse().expect("it was prepared");
            match self.world.lock().unwrap().happened.get(&job) {
                _ if self.spec.effect != Effect::Checkable => {}
                Some((key, _)) if *key == call.key => return done(job),
                Some(_) | None => return Evidence::NotApplied,
            }
            ask_the_keeper(&self.world, job, &call)
        })
    }

    fn reattach(&self, call: Call, _: Bytes) -> BoxFuture<'_, Evidence> {
        Box::pin(async move { attend(&self.world, call.parse().expect("it was prepared"), &call).await })
    }

    fn release(&self, call: &Call, _: &[u8]) {
        let mut world = self.world.lock().unwrap();
        let removed = world.commands.remove_entry(&call.nonce.0);
        world.deleted.extend(removed);
    }
}

fn act(world: &Shared, effect: Effect, job: Job, call: &Call) -> Evidence {
    let mut world = world.lock().unwrap();
    match effect {
        Effect::ReadOnly => {
            let receipts = world.happened.keys().filter(|other| other.session == job.session).map(|job| job.receipt());
            return Evidence::Finished(Output::text(receipts.collect::<String>()));
        }
        Effect::Supervised => {
            let ticks = world.rng.u32(1..6);
            world.commands.insert(call.nonce.0, Command::Running(job, call.key, ticks));
            return Evidence::Running;
        }
        Effect::Keyed { .. } if world.remembers(job, call.key) => {}
        Effect::Keyed { .. } | Effect::Checkable | Effect::Opaque | Effect::Stepwise => world.apply(job, call.key),
    }
    done(job)
}

fn ask_the_keeper(world: &Shared, job: Job, call: &Call) -> Evidence {
    let mut world = world.lock().unwrap();
    match world.commands.get(&call.nonce.0) {
        Some(Command::Running(_, _, 1..)) if call.cancel.is_cancelled() => {
            world.commands.insert(call.nonce.0, Command::Ended(Receipt::Cancelled));
            Evidence::Running
        }
        Some(Command::Armed | Command::Running(..)) => Evidence::Running,
        Some(Command::Ended(Receipt::Done)) => done(job),
        Some(Command::Ended(Receipt::NeverStarted)) => Evidence::NotApplied,
        Some(Command::Ended(Receipt::Cancelled)) => Evidence::Cancelled(Output::error("cancelled")),
        None => {
            if world.engine_only {
                world.violate("a command is in doubt although only the engine was killed");
            }
            Evidence::Unknown(String::new())
        }
    }
}

async fn attend(world: &Shared, job: Job, call: &Call) -> Evidence {
    loop {
        match ask_the_keeper(world, job, call) {
            Evidence::Running => tokio::time::sleep(Duration::from_millis(TICK)).await,
            evidence => return evidence,
        }
    }
}
