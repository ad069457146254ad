//! Datagram endpoints and SIDR.

use ironband_kernel::{Duration, Error, Limits, Options};
use ironband_tests::cluster::Cluster;

use crate::support::{PORT, server_address};

#[test]
fn a_published_endpoint_is_found_and_answers() {
    let (mut cluster, [a, b]) = Cluster::start(40, "", &Limits::DEFAULT);
    let server = b.spawn(async |node| -> Result<(), Error> {
        let client = node.client()?;
        let mut endpoint = client.datagram_endpoint(&Options::DEFAULT).await?;
        endpoint.publish(PORT)?;
        endpoint.post_receive(client.buffer(4096)?)?;
        for _ in 0..3 {
            let datagram = endpoint.receive().await?;
            endpoint.post_receive(client.buffer(4096)?)?;
            endpoint.send_to(datagram.buffer, &datagram.sender).await?;
        }
        endpoint.close().await;
        Ok(())
    });
    cluster.run_for(Duration::from_secs(1));
    cluster.on(a, async |node| {
        let client = node.client().unwrap();
        let endpoint = client.datagram_endpoint(&Options::DEFAULT).await.unwrap();
        let mut unpublished = server_address(1);
        unpublished.set_port(PORT + 1);
        assert_eq!(
            client.look_up(unpublished, &[]).await,
            Err(Error::LookupRefused(1))
        );
        let to = client.look_up(server_address(1), &[]).await.unwrap();
        for len in [1, 2048, 100] {
            let mut sent = client.buffer(len).unwrap();
            sent.fill(len as u8 | 1);
            endpoint.post_receive(client.buffer(4096).unwrap()).unwrap();
            let sent = endpoint.send_to(sent, &to).await.unwrap();
            assert_eq!(*endpoint.receive().await.unwrap().buffer, *sent);
            if len == 2048 {
                let failed = endpoint
                    .send_to(client.buffer(9000).unwrap(), &to)
                    .await
                    .unwrap_err();
                assert!(
                    failed.buffer.is_some(),
                    "a datagram over the MTU fails alone"
                );
            }
        }
    });
    cluster.finish(server).unwrap();
    cluster.shut_down(a);
}
