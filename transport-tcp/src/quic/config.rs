//! QUIC's parameters, for links that are faster than those its defaults were made for.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use quinn_proto::{
    AckFrequencyConfig, ClientConfig, ConnectionId, MtuDiscoveryConfig, ServerConfig,
    TransportConfig, VarInt,
};

use super::{
    connection::{LANES, LARGEST_WINDOW},
    tls,
};
use crate::{derive::derive, os};

/// Only loopback carries more.
pub const LONGEST_DATAGRAM: u16 = 16_000;
/// What every path must carry.
const SHORTEST_DATAGRAM: u16 = 1200;

/// What the client addresses its first packets to. Strangers cannot guess it.
pub fn ticket(key: &[u8; 32]) -> ConnectionId {
    ConnectionId::new(&derive(key, "quic ticket", &[])[..16])
}

fn transport(remote: SocketAddr) -> Arc<TransportConfig> {
    let longest = os::longest_datagram(remote).unwrap_or(1452);
    let mut discovery = MtuDiscoveryConfig::default();
    discovery
        .upper_bound(longest.clamp(SHORTEST_DATAGRAM.into(), LONGEST_DATAGRAM.into()) as u16)
        // Bursts of loss can pass for a shrunken path.
        .black_hole_cooldown(Duration::from_secs(1));
    // The last packet of a message is sent again only after the longest delay of an acknowledgement.
    let mut acknowledgements = AckFrequencyConfig::default();
    acknowledgements.max_ack_delay(Some(Duration::from_millis(2)));
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(VarInt::from_u32(0))
        .max_concurrent_uni_streams(VarInt::from_u32(LANES as u32))
        .stream_receive_window(LARGEST_WINDOW.into())
        // The engine's heartbeats decide when a peer is lost.
        .max_idle_timeout(None)
        .initial_rtt(Duration::from_millis(10))
        .mtu_discovery_config(Some(discovery))
        .ack_frequency_config(Some(acknowledgements))
        .datagram_receive_buffer_size(None);
    Arc::new(config)
}

pub fn client(key: &[u8; 32], remote: SocketAddr) -> io::Result<ClientConfig> {
    let (mut config, ticket) = (ClientConfig::new(Arc::new(tls::client(key)?)), ticket(key));
    config.transport_config(transport(remote)).initial_dst_cid_provider(Arc::new(move || ticket));
    Ok(config)
}

pub fn server(key: &[u8; 32], remote: SocketAddr) -> io::Result<Arc<ServerConfig>> {
    let mut config = ServerConfig::with_crypto(Arc::new(tls::server(key)?));
    config.transport_config(transport(remote)).migration(false);
    Ok(Arc::new(config))
}
