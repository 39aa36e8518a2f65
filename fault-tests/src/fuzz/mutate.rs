//! Seeded changes to valid inputs, to their structure and to their bytes.

use fastrand::Rng;
use serde_json::{Value, json};

fn odd(rng: &mut Rng) -> Value {
    let values = json!([null, true, 0, 1, 2, 7, -1, 0.5, 1e300, u32::MAX, i64::MAX, u64::MAX, "", "0", "ffffffffffffffff",
        "\u{0}\u{1b}[2J", "é🦀\u{feff}", "{", "/", "..", [], [null], [[]], {}, {"type": "text"}]);
    rng.choice(values.as_array().unwrap()).unwrap().clone()
}

fn some_part<'a>(rng: &mut Rng, value: &'a mut Value) -> &'a mut Value {
    let len = value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len())).unwrap_or(0);
    if len == 0 || rng.u8(..8) == 0 {
        return value;
    }
    let at = rng.usize(..len);
    match value {
        Value::Array(items) => some_part(rng, &mut items[at]),
        value => some_part(rng, value.as_object_mut().unwrap().values_mut().nth(at).unwrap()),
    }
}

/// A few changes to `items`: to their order, or to a part of one. One that `is_usable` refuses is taken back.
pub(super) fn sequence(rng: &mut Rng, items: &[Value], is_usable: impl Fn(&Value) -> bool) -> Vec<Value> {
    let mut changed = items.to_vec();
    for _ in 0..rng.usize(1..6) {
        let (at, other) = (rng.usize(..changed.len()), rng.usize(..changed.len()));
        let (mut item, mut donor) = (changed[at].clone(), changed[other].clone());
        match rng.u8(..8) {
            0 if changed.len() > 1 => drop(changed.remove(at)),
            1 => changed.swap(at, other),
            2 => changed.insert(other, item),
            kind => {
                *some_part(rng, &mut item) = if kind < 5 { some_part(rng, &mut donor).take() } else { odd(rng) };
                if is_usable(&item) {
                    changed[at] = item;
                }
            }
        }
    }
    changed
}

/// Changes the bytes in one case of three.
pub(super) fn bytes(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    while !bytes.is_empty() && rng.u8(..3) == 0 {
        let at = rng.usize(..bytes.len());
        match rng.u8(..5) {
            0 => bytes.truncate(at),
            1 => drop(bytes.drain(at..bytes.len().min(at + rng.usize(1..20)))),
            2 => drop(bytes.splice(at..at, vec![*rng.choice(b"\n\r\"[\\\xff").unwrap(); rng.usize(1..12)])),
            _ => bytes[at] = rng.u8(..),
        }
    }
    bytes
}

pub(super) fn lines(rng: &mut Rng, items: &[Value], frame: impl Fn(&Value) -> String) -> Vec<u8> {
    let text: String = sequence(rng, items, |_| true).iter().map(frame).collect();
    bytes(rng, text.into())
}
