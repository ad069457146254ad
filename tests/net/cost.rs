//! What a datagram costs the node.

use ironband_kernel::Duration;

use crate::*;

const REQUESTS: u64 = 200;
/// For the timers that fall due meanwhile.
const SPARE_ROUNDS: u64 = 10;

#[test]
fn a_request_and_its_reply_take_one_round_at_each_end() {
    for line in ["ping 192.0.2.2", "echo 192.0.2.2 --udp -p 7100"] {
        let (mut cluster, nodes @ [a, b]) = pair("");
        b.spawn(async |node| {
            let client = node.client().unwrap();
            let (socket, mut data) = (client.udp_bind(7100).unwrap(), [0; 100]);
            while let Ok((len, peer)) = socket.receive_from(&mut data).await {
                socket.send_to(&data[..len], peer).await.unwrap();
            }
        });
        cluster.run_for(Duration::from_secs(5));
        cluster.command(a, &format!("{line} -c 1"));
        let before = nodes.map(|node| cluster.runner.rounds(node.host));
        cluster.command(a, &format!("{line} -c {REQUESTS} -i 0 -q"));
        for (node, before) in nodes.into_iter().zip(before) {
            let rounds = cluster.runner.rounds(node.host) - before;
            assert!(rounds <= REQUESTS + SPARE_ROUNDS, "{line}: {rounds}");
        }
    }
}
