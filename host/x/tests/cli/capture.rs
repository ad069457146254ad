//! Wireshark judges the packets of whole runs.

use crate::support::{Folder, guests, run};

struct Capture(Folder);

impl Capture {
    fn of(words: &str) -> Self {
        let (_turn, folder) = (guests(), Folder::new());
        folder
            .x(&format!("{words} -i 0.05 -W 30 --pcap run.pcap"))
            .exits(0);
        Self(folder)
    }

    /// Whether as many packets as each range allows match its display filter.
    fn has(&self, wanted: &[(&str, std::ops::RangeInclusive<usize>)]) {
        for (filter, range) in wanted {
            let mut tshark = ironband_x::tools::debian::tshark().unwrap();
            tshark.args(["-n", "-o", "ip.check_checksum:TRUE", "-Y", filter, "-r"]);
            let packets = run(tshark.arg(self.0.join("run.pcap")), "").exits(0).stdout;
            assert!(
                range.contains(&packets.lines().count()),
                "{filter}:\n{packets}"
            );
        }
    }
}

const NONE: std::ops::RangeInclusive<usize> = 0..=0;
const SOME: std::ops::RangeInclusive<usize> = 1..=usize::MAX;
const FAULTY: &str = "!infiniband || _ws.malformed || _ws.expert.severity >= error";

#[test]
fn a_datagram_ping_decodes_from_the_sweep_to_the_reply() {
    Capture::of("ping -c 3").has(&[
        (FAULTY, NONE),
        ("infiniband.mad.mgmtclass == 0x81 && infiniband.nodeinfo.nodeguid == 0x0002c90300ab0010", SOME),
        ("infiniband.mad.method == 0x81 && infiniband.mcmemberrecord.mgid == ff12:401b:ffff::ffff:ffff", SOME),
        ("infiniband.mad.method == 0x81 && infiniband.pathrecord.dlid > 0", SOME),
        ("arp.opcode == 1 && arp.hw.type == 32 && arp.dst.proto_ipv4 == 192.0.2.2", SOME),
        ("arp.opcode == 2 && arp.src.proto_ipv4 == 192.0.2.2", SOME),
        ("icmp.type == 8 && icmp.checksum.status == 1", 3..=3),
        ("icmp.type == 0 && icmp.checksum.status == 1", 3..=3),
    ]);
}

#[test]
fn a_connected_ping_of_linux_travels_on_rc() {
    const RC_SEND: &str = "infiniband.bth.opcode <= 4";
    /// 65,000 bytes at the fabric's largest MTU.
    const PACKETS_MIN: usize = 16;
    Capture::of("ping -c 2 --mode connected -s 65000 --peer linux").has(&[
        ("!infiniband || (infiniband.mad && _ws.malformed)", NONE),
        ("infiniband.cm.req.serviceid", SOME),
        ("infiniband.cm.rep.localqpn", SOME),
        ("infiniband.cm.rtu.localcommid", SOME),
        (RC_SEND, 2 * 2 * PACKETS_MIN..=usize::MAX),
        ("infiniband.bth.opcode == 100 && ip.addr == 192.0.2.1", NONE),
    ]);
}
