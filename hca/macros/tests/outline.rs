//! An outlined function behaves as the `async fn` that it was written as.

use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use ironband_macros::outline;

struct Pair {
    used: u8,
    _unused: Rc<()>,
}

#[outline]
async fn add(pair: Pair, _guard: Rc<()>, total: &mut u8) -> u8 {
    *total += pair.used;
    *total
}

fn pair(held: &Rc<()>) -> Pair {
    Pair {
        used: 2,
        _unused: held.clone(),
    }
}

#[test]
fn it_holds_even_unused_arguments_until_it_ends() {
    let (held, mut total) = (Rc::new(()), 1);
    let mut future = pin!(add(pair(&held), held.clone(), &mut total));
    assert_eq!(Rc::strong_count(&held), 3);
    let outcome = future
        .as_mut()
        .poll(&mut Context::from_waker(Waker::noop()));
    assert_eq!((outcome, Rc::strong_count(&held)), (Poll::Ready(3), 1));
}

#[test]
fn dropped_before_a_poll_it_does_nothing_and_frees_its_arguments() {
    let (held, mut total) = (Rc::new(()), 1);
    drop(add(pair(&held), held.clone(), &mut total));
    assert_eq!((total, Rc::strong_count(&held)), (1, 1));
}
