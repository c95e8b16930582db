//! Encrypting a conversation with ChaCha20-Poly1305.
//!
//! Each direction of each connection has a key of its own, and its messages are numbered. So one
//! that is changed, dropped, repeated or sent back is refused.

use std::io;

/// Whether this build can encrypt.
pub(super) const IS_BUILT: bool = cfg!(feature = "encrypt");

#[cfg(feature = "encrypt")]
pub(super) use built::Seal;
#[cfg(not(feature = "encrypt"))]
pub(super) use unbuilt::Seal;

#[cfg(feature = "encrypt")]
mod built {
    use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

    use super::io;

    /// One direction.
    pub struct Seal {
        key: LessSafeKey,
        count: u64,
    }

    fn failure(_: ring::error::Unspecified) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidData, "a message was changed on its way")
    }

    impl Seal {
        pub fn new(key: [u8; 32]) -> Option<Self> {
            let key = LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &key).ok()?);
            Some(Self { key, count: 0 })
        }

        fn next_nonce(&mut self) -> Nonce {
            let mut nonce = [0; NONCE_LEN];
            nonce[..8].copy_from_slice(&self.count.to_le_bytes());
            self.count += 1;
            Nonce::assume_unique_for_key(nonce)
        }

        pub fn close(&mut self, message: &mut Vec<u8>) -> io::Result<()> {
            let nonce = self.next_nonce();
            self.key.seal_in_place_append_tag(nonce, Aad::empty(), message).map_err(failure)
        }

        pub fn open(&mut self, message: &mut Vec<u8>) -> io::Result<()> {
            let nonce = self.next_nonce();
            let len = self.key.open_in_place(nonce, Aad::empty(), message).map_err(failure)?.len();
            message.truncate(len);
            Ok(())
        }
    }

    #[test]
    fn only_the_next_message_opens_and_only_unchanged() {
        let seal = |key| Seal::new([key; 32]).unwrap();
        let mut sender = seal(1);
        let [first, second] = [(); 2].map(|()| {
            let mut message = b"roster".to_vec();
            sender.close(&mut message).unwrap();
            message
        });
        assert_ne!(first, second);
        assert!(seal(1).open(&mut second.clone()).is_err());
        assert!(seal(2).open(&mut first.clone()).is_err());
        for at in 0..first.len() {
            let mut changed = first.clone();
            changed[at] ^= 1;
            assert!(seal(1).open(&mut changed).is_err());
        }
        let mut receiver = seal(1);
        for mut message in [first, second] {
            receiver.open(&mut message).unwrap();
            assert_eq!(message, b"roster");
        }
    }
}

#[cfg(not(feature = "encrypt"))]
mod unbuilt {
    use super::io;

    /// There is none, so nothing can pass for encrypted.
    pub enum Seal {}

    impl Seal {
        pub fn new(_: [u8; 32]) -> Option<Self> {
            None
        }

        pub fn close(&mut self, _: &mut Vec<u8>) -> io::Result<()> {
            match *self {}
        }

        pub fn open(&mut self, _: &mut Vec<u8>) -> io::Result<()> {
            match *self {}
        }
    }
}
