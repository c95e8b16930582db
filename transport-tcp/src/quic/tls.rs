//! TLS 1.3 with raw public keys (RFC 7250), so that there are no certificates to manage.
//!
//! Both ends derive both signing keys from the pair's key, and each accepts only the other's.

use std::{io, sync::Arc};

use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{
        CryptoProvider, WebPkiSupportedAlgorithms, ring, verify_tls13_signature_with_raw_key,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::CertifiedKey,
    version::TLS13,
};

use crate::derive::derive;

/// What precedes an Ed25519 seed in PKCS #8 (RFC 8410).
const PKCS8_PREFIX: [u8; 16] =
    [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

const CLIENT: &str = "quic client";
const SERVER: &str = "quic server";

fn identity(key: &[u8; 32], role: &str) -> io::Result<Arc<CertifiedKey>> {
    let private = [&PKCS8_PREFIX[..], &derive(key, role, &[])].concat();
    let signer = ring::sign::any_eddsa_type(&private.into()).map_err(io::Error::other)?;
    let public = signer.public_key().ok_or(io::ErrorKind::Unsupported)?.to_vec();
    Ok(Arc::new(CertifiedKey::new(vec![public.into()], signer)))
}

fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "its successor, aws-lc, is a far larger C build")]
    let mut provider = ring::default_provider();
    // The fastest of the suites, where the processor has AES.
    let first = ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
    provider.cipher_suites.sort_by_key(|suite| *suite != first);
    Arc::new(provider)
}

pub fn client(key: &[u8; 32]) -> io::Result<QuicClientConfig> {
    let ours = AlwaysResolvesClientRawPublicKeys::new(identity(key, CLIENT)?);
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Only::new(key, SERVER)?)
        .with_client_cert_resolver(Arc::new(ours));
    (config.enable_sni, config.resumption) = (false, Resumption::disabled());
    config.try_into().map_err(io::Error::other)
}

pub fn server(key: &[u8; 32]) -> io::Result<QuicServerConfig> {
    let ours = AlwaysResolvesServerRawPublicKeys::new(identity(key, SERVER)?);
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])
        .map_err(io::Error::other)?
        .with_client_cert_verifier(Only::new(key, CLIENT)?)
        .with_cert_resolver(Arc::new(ours));
    config.send_tls13_tickets = 0;
    config.try_into().map_err(io::Error::other)
}

/// Accepts the holder of one key.
#[derive(Debug)]
struct Only {
    public: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Only {
    fn new(key: &[u8; 32], role: &str) -> io::Result<Arc<Self>> {
        let public = identity(key, role)?.cert[0].clone();
        Ok(Arc::new(Self { public, algorithms: provider().signature_verification_algorithms }))
    }

    fn check(&self, public: &CertificateDer<'_>) -> Result<(), Error> {
        if *public == self.public { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// What the verifiers of the two sides have in common.
macro_rules! check_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let public = self.public[..].into();
            verify_tls13_signature_with_raw_key(message, &public, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Only {
    fn verify_server_cert(
        &self,
        public: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(public).map(|()| ServerCertVerified::assertion())
    }

    check_signatures!();
}

impl ClientCertVerifier for Only {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        public: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(public).map(|()| ClientCertVerified::assertion())
    }

    check_signatures!();
}
