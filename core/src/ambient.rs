//! The one thread-local: what operations on this thread run under, such as the modes and the recorder. It holds at most
//! one value of each type, and knows none of the types, so each part of tare keeps its own to itself.

use std::any::Any;
use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Mutex, MutexGuard, PoisonError};

thread_local! {
    static VALUES: RefCell<Vec<Rc<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// This thread's value of the type. A thread's destructors may run after all are gone, and then find none.
pub fn get<T: 'static>() -> Option<Rc<T>> {
    let found = VALUES.try_with(|values| values.borrow().iter().find(|value| value.is::<T>()).cloned());
    found.ok().flatten()?.downcast().ok()
}

/// Sets or removes this thread's value of the type, and gives back the old one.
pub fn replace<T: 'static>(new: Option<Rc<T>>) -> Option<Rc<T>> {
    let old = VALUES.try_with(|values| {
        let mut values = values.borrow_mut();
        let old = values.iter().position(|value| value.is::<T>()).map(|place| values.swap_remove(place));
        values.extend(new.map(|new| new as Rc<dyn Any>));
        old
    });
    old.ok().flatten()?.downcast().ok()
}

/// Runs `body` under `value`, and then puts the old one back, even after a panic.
pub fn with<T: 'static, R>(value: Rc<T>, body: impl FnOnce() -> R) -> R {
    struct Restore<T: 'static>(Option<Rc<T>>);
    impl<T> Drop for Restore<T> {
        fn drop(&mut self) {
            replace(self.0.take());
        }
    }
    let _restore = Restore(replace(Some(value)));
    body()
}

/// Locks even after another thread's panic, which leaves nothing here half-changed; a `Drop` must not panic in turn.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
