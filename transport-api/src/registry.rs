//! The memory that the library owns, by address, so that a transport recognises any slice of it.

use std::{
    any::Any,
    collections::BTreeMap,
    mem::ManuallyDrop,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use parking_lot::{Mutex, RwLock};
use rankwire_base::fork::Owner;

static ALLOCATIONS: RwLock<BTreeMap<usize, Arc<Allocation>>> = RwLock::new(BTreeMap::new());

/// One piece of library-owned memory. It stays mapped for as long as this value lives.
///
/// Its owner may write it at any time, so only a device or the kernel may read it from here.
pub struct Allocation {
    start: *mut u8,
    size: usize,
    // Declared before the memory, so that they are dropped first.
    attachments: Mutex<Vec<(usize, Arc<dyn Any + Send + Sync>)>>,
    /// The memory, once its owner has let go of it.
    orphan: Mutex<Option<Box<dyn Send>>>,
}

// SAFETY: the pointer is never dereferenced here, and the other fields are behind locks.
unsafe impl Send for Allocation {}
// SAFETY: as above.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// The allocation that holds all of `bytes`.
    pub fn holding(bytes: &[u8]) -> Option<Arc<Self>> {
        let (allocations, address) = (ALLOCATIONS.read(), bytes.as_ptr().addr());
        let (start, allocation) = allocations.range(..=address).next_back()?;
        (address - start + bytes.len() <= allocation.size).then(|| allocation.clone())
    }

    /// Its first byte.
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The value kept under `key`, which is made once and dropped just before the memory is freed.
    pub fn attachment<T: Any + Send + Sync>(&self, key: usize, make: impl FnOnce() -> T) -> Arc<T> {
        let mut attachments = self.attachments.lock();
        let mut known = attachments.iter().filter(|(known, _)| *known == key);
        known.find_map(|(_, value)| value.clone().downcast().ok()).unwrap_or_else(|| {
            let value = Arc::new(make());
            attachments.push((key, value.clone()));
            value
        })
    }
}

/// Memory that is listed as an [`Allocation`] until it is dropped.
pub struct Listed<M: Send + 'static> {
    memory: ManuallyDrop<M>,
    allocation: Arc<Allocation>,
    owner: Owner,
}

impl<M: DerefMut<Target = [u8]> + Send + 'static> Listed<M> {
    /// Lists `memory`.
    ///
    /// # Safety
    /// Its bytes are not empty, and stay where they are until it is dropped, even if it is moved.
    pub unsafe fn new(mut memory: M) -> Self {
        let allocation = Arc::new(Allocation {
            start: memory.as_mut_ptr(),
            size: memory.len(),
            attachments: Mutex::default(),
            orphan: Mutex::default(),
        });
        ALLOCATIONS.write().insert(allocation.start.addr(), allocation.clone());
        Self { memory: ManuallyDrop::new(memory), allocation, owner: Owner::current() }
    }
}

impl<M: Deref<Target = [u8]> + Send + 'static> Deref for Listed<M> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.memory
    }
}

impl<M: DerefMut<Target = [u8]> + Send + 'static> DerefMut for Listed<M> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory
    }
}

impl<M: Send + 'static> Drop for Listed<M> {
    fn drop(&mut self) {
        // The list keeps the attachments alive, which stand for the parent's registrations.
        if self.owner.in_forked_child() {
            return;
        }
        ALLOCATIONS.write().remove(&self.allocation.start.addr());
        // SAFETY: the field is not used again.
        let memory = unsafe { ManuallyDrop::take(&mut self.memory) };
        *self.allocation.orphan.lock() = Some(Box::new(memory));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Journal = Arc<Mutex<Vec<&'static str>>>;

    struct Noted(Vec<u8>, &'static str, Journal);

    impl Deref for Noted {
        type Target = [u8];

        fn deref(&self) -> &[u8] {
            &self.0
        }
    }

    impl DerefMut for Noted {
        fn deref_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }

    impl Drop for Noted {
        fn drop(&mut self) {
            self.2.lock().push(self.1);
        }
    }

    #[test]
    fn a_holder_keeps_the_memory_and_attachments_go_first() {
        let journal = Journal::default();
        // SAFETY: a vector's elements do not move with it.
        let listed = unsafe { Listed::new(Noted(vec![0; 100], "memory", journal.clone())) };
        assert!(Allocation::holding(&[0; 10]).is_none());
        let held = Allocation::holding(&listed[90..]).unwrap();
        assert_eq!((held.start().cast_const(), held.size()), (listed.as_ptr(), 100));

        held.attachment(7, || Noted(Vec::new(), "attachment", journal.clone()));
        let again = Allocation::holding(&listed[..1]).unwrap();
        again.attachment::<Noted>(7, || panic!("made twice"));
        assert_eq!(*again.attachment(8, || 5), 5);

        drop((listed, again));
        assert!(journal.lock().is_empty());
        drop(held);
        assert_eq!(*journal.lock(), ["attachment", "memory"]);
    }
}
