//! A MAD agent for `ibsysstat`'s vendor class, and a table query to the subnet administrator.
//!
//! From a Linux node, `ibsysstat LID host` prints this node's greeting.

#![no_std]
#![no_main]

use ironband_x86::ib::MAD_LEN;
use ironband_x86::{Error, MadHeader, Node};

const CLASS: u8 = 0x33;
const OPENFABRICS_OUI: u32 = 0x00_1405;
const PING: u16 = 0x10;
const HOST_INFO: u16 = 0x11;
const UNSUPPORTED: u16 = 0x000c;
/// After the MAD, RMPP and vendor headers.
const DATA: usize = 40;
const GREETING: &[u8] = b"hello from a MAD agent";
const NODE_RECORD: u16 = 0x11;

ironband_x86::entry!(main);

async fn main(node: Node<'static>) -> Result<(), Error> {
    node.ready().await?;
    let client = node.client()?;
    let agent = client.serving_agent(CLASS, 1, OPENFABRICS_OUI)?;

    let mut storage = [0; 32 * 1024];
    let nodes = client
        .query_table(NODE_RECORD, 0, &[], &mut storage)
        .await?
        .len();
    writeln!(node, "agent: ready, on a subnet of {nodes} ports");

    let mut mad = [0; MAD_LEN];
    loop {
        let (_, sender) = agent.receive(&mut mad).await?;
        let Some(request) = MadHeader::parse(&mad) else {
            continue;
        };
        mad[DATA..].fill(0);
        let status = match request.attribute {
            PING => 0,
            HOST_INFO => {
                mad[DATA..][..GREETING.len()].copy_from_slice(GREETING);
                0
            }
            _ => UNSUPPORTED,
        };
        request.response(status).emit(&mut mad);
        agent.send(&sender, &mad).await?;
    }
}
