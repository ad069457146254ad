//! Datagram endpoints and SIDR.

use ironband_kernel::select::{Either, select};
use ironband_kernel::{Client, DatagramEndpoint, Duration, Error, Limits, Options};
use ironband_tests::cluster::{Cluster, Member};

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

fn open(cluster: &mut Cluster, member: Member) -> (Client<'static>, DatagramEndpoint<'static>) {
    cluster.on(member, async |node| {
        let client = node.client().unwrap();
        let endpoint = client.datagram_endpoint(&Options::DEFAULT).await.unwrap();
        (client, endpoint)
    })
}

#[test]
fn a_buffer_that_a_datagram_could_overflow_is_refused() {
    let (mut cluster, [member]) = Cluster::start(41, "", &Limits::DEFAULT);
    let (client, endpoint) = open(&mut cluster, member);
    let failed = endpoint
        .post_receive(client.buffer(64).unwrap())
        .unwrap_err();
    assert_eq!(failed.error, Error::BufferTooSmall(4096 + 40));
    assert!(failed.buffer.is_some());
}

#[test]
fn an_endpoint_ends_when_its_slot_gets_another_partition() {
    let (mut cluster, [member]) = Cluster::start(42, "", &Limits::DEFAULT);
    let (client, endpoint) = open(&mut cluster, member);
    endpoint.post_receive(client.buffer(4096).unwrap()).unwrap();
    let receive = member.spawn(async move |_| endpoint.receive().await.unwrap_err());
    for (table, ends) in [([0xffff, 0x8001], false), ([0x8001, 0xffff], true)] {
        let mut world = cluster.bench.world();
        let now = world.now();
        let fabric = world.fabric_mut();
        fabric.configure_sm(now, |sm| sm.default_pkeys = table.to_vec());
        drop(world);
        cluster.run_for(Duration::from_secs(5));
        assert_eq!(receive.is_done(), ends);
    }
    let failed = cluster.finish(receive);
    assert_eq!(failed.error, Error::PartitionChanged);
    assert!(failed.buffer.is_some());
}

#[test]
fn a_send_that_is_dropped_while_it_mends_the_queue_does_not_fail_the_next() {
    let (mut cluster, [member]) = Cluster::start(43, "", &Limits::DEFAULT);
    let (client, mut endpoint) = open(&mut cluster, member);
    endpoint.publish(PORT).unwrap();
    cluster.on(member, async move |_| {
        let to = client.look_up(server_address(0), &[]).await.unwrap();
        let send = |len| endpoint.send_to(client.buffer(len).unwrap(), &to);
        send(9000).await.unwrap_err();
        assert!(matches!(
            select(send(8), async {}).await,
            Either::Second(())
        ));
        send(8).await.unwrap();
    });
}
