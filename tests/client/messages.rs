//! Sends, receives, RDMA and atomics.

use std::rc::Rc;

use ironband_kernel::heapless::Vec;
use ironband_kernel::join::join3;
use ironband_kernel::{
    Access, BufferQueue, Done, Duration, Error, Limits, Operation, Options, Payload, Remote,
    SendFlags, SendRequest, Status,
};
use ironband_tests::cards::Kind;
use ironband_tests::cluster::{Cluster, address};

use crate::support::{End, join, pair, used};

#[test]
fn messages_arrive_in_order_with_their_immediates() {
    let (mut cluster, a, b) = pair(1, &Options::DEFAULT, 3);
    a.run(&mut cluster, async |a| {
        let back = a.connection.send(a.buffer(b"first")).await.unwrap();
        assert_eq!(&*back, b"first");
        a.connection
            .send_immediate(a.buffer(b"second"), 0x0102_0304)
            .await
            .unwrap();
        a.connection.send(a.buffer(b"")).await.unwrap();
    });
    b.run(&mut cluster, async |b| {
        let expected: [(&[u8], _); 3] = [
            (b"first", None),
            (b"second", Some(0x0102_0304)),
            (b"", None),
        ];
        for (cookie, (bytes, immediate)) in (0..).zip(expected) {
            let message = b.connection.receive().await.unwrap();
            assert_eq!((&*message.buffer, message.immediate), (bytes, immediate));
            assert_eq!(message.buffer.cookie(), cookie);
        }
    });
}

#[test]
fn sends_from_several_futures_take_turns() {
    let (mut cluster, a, b) = pair(2, &Options::DEFAULT, 3);
    a.run(&mut cluster, async |a| {
        let send = async |byte| a.connection.send(a.buffer(&[byte])).await.unwrap()[0];
        assert_eq!(join3(send(1), send(2), send(3)).await, (1, 2, 3));
    });
    b.run(&mut cluster, async |b| {
        for byte in 1..=3 {
            assert_eq!(*b.connection.receive().await.unwrap().buffer, [byte]);
        }
    });
}

#[test]
fn a_send_that_is_no_longer_polled_keeps_no_other_from_its_turn() {
    let (mut cluster, a, _b) = pair(2, &Options::DEFAULT, 3);
    // An audit polls every task, which would end the wait.
    cluster.audits = false;
    a.run(&mut cluster, async |a| {
        let send = async |byte| a.connection.send(a.buffer(&[byte])).await.unwrap()[0];
        let (mut first, mut second) = (std::pin::pin!(send(1)), std::pin::pin!(send(2)));
        ironband_kernel::select::select(&mut first, &mut second).await;
        let task = a.client.node().task();
        task.sleep(Duration::from_millis(1)).await;
        assert_eq!(send(3).await, 3);
    });
}

#[test]
fn chains_are_gathered_and_scattered() {
    let mut options = Options::DEFAULT;
    options.segments = 3;
    let (mut cluster, a, b) = pair(3, &options, 0);
    let mut sink = b.client.buffer(256).unwrap();
    sink.chain(b.client.buffer(256).unwrap());
    b.connection.post_receive(sink).unwrap();
    a.run(&mut cluster, async |a| {
        let mut message = a.buffer(&[1; 200]);
        message.chain(a.buffer(&[2; 56]));
        message.chain(a.buffer(&[3; 44]));
        a.connection.send(message).await.unwrap();
    });
    let mut head = b.run(&mut cluster, async |b| {
        b.connection.receive().await.unwrap().buffer
    });
    assert_eq!(*head, [[1; 200].as_slice(), &[2; 56]].concat());
    assert_eq!(*head.unchain().unwrap(), [3; 44]);
}

#[test]
fn reads_writes_and_atomics_reach_a_region() {
    let (mut cluster, a, b) = pair(4, &Options::DEFAULT, 1);
    let region = b.run(&mut cluster, async |b| {
        b.client
            .register(b.client.buffer(20_000).unwrap(), Access::ALL)
            .await
            .unwrap()
    });
    let pattern: std::vec::Vec<u8> = (0..19_992u32).map(|index| (index % 251) as u8).collect();
    let (word, sent) = (region.remote(), pattern.clone());
    let rest = Remote {
        address: word.address + 8,
        ..word
    };
    a.run(&mut cluster, async move |a| {
        a.connection
            .write_immediate(a.buffer(&sent), rest, 7)
            .await
            .unwrap();
        let back = a
            .connection
            .read(a.client.buffer(sent.len()).unwrap(), rest)
            .await
            .unwrap();
        assert_eq!(*back, *sent);
        assert_eq!(a.connection.fetch_add(word, 0x0102).await, Ok(0));
        assert_eq!(a.connection.compare_swap(word, 1, 9).await, Ok(0x0102));
        assert_eq!(a.connection.compare_swap(word, 0x0102, 9).await, Ok(0x0102));
    });
    let buffer = b.run(&mut cluster, async |b| {
        let notice = b.connection.receive().await.unwrap();
        assert_eq!((notice.immediate, notice.written), (Some(7), Some(19_992)));
        region.deregister().await.unwrap()
    });
    assert_eq!(buffer[..8], 9u64.to_le_bytes());
    assert_eq!(buffer[8..], pattern);
}

#[test]
fn a_batch_is_inline_and_signalled_selectively() {
    let mut options = Options::DEFAULT;
    options.inline_len = 32;
    let (mut cluster, a, b) = pair(5, &options, 0);
    let [mut sender, mut receiver] =
        [a.connection, b.connection].map(|end| Rc::into_inner(end).unwrap());
    let received = b.member.spawn(async move |_| {
        let queue = receiver.work_queue().await.unwrap();
        let mut buffers = BufferQueue::new();
        (0..16).for_each(|_| buffers.push(b.client.buffer(32).unwrap()));
        queue.post_receives(&mut buffers).unwrap();
        let mut firsts = vec![];
        while firsts.len() < 16 {
            let mut batch = Vec::<_, 16>::new();
            queue.wait_receives(&mut batch).await.unwrap();
            firsts.extend(batch.iter().map(|done| done.buffer.as_ref().unwrap()[31]));
        }
        firsts
    });
    cluster.on(a.member, async move |_| {
        let payloads: [[u8; 32]; 16] = std::array::from_fn(|index| [index as u8; 32]);
        let mut requests: [SendRequest; 16] = std::array::from_fn(|index| SendRequest {
            id: index as u64,
            operation: Operation::Send,
            payload: Payload::Inline(&payloads[index]),
            flags: if index == 15 {
                SendFlags::SIGNAL
            } else {
                SendFlags::NONE
            },
        });
        let queue = sender.work_queue().await.unwrap();
        queue.post_sends(&mut requests).unwrap();
        let mut completions = Vec::<_, 16>::new();
        queue.wait_sends(&mut completions).await.unwrap();
        assert_eq!(completions.len(), 1);
        assert_eq!((completions[0].id, completions[0].done), (15, Done::Sent));
    });
    assert_eq!(
        cluster.finish(received),
        (0..16).collect::<std::vec::Vec<u8>>()
    );
}

#[test]
fn a_cancelled_receive_loses_no_message() {
    let (mut cluster, a, b) = pair(6, &Options::DEFAULT, 16);
    let sender = a.clone();
    let sent = a.member.spawn(async move |node| {
        for byte in 0..16 {
            node.task()
                .sleep(Duration::from_micros(u64::from(byte) * 7))
                .await;
            sender
                .connection
                .send(sender.buffer(&[byte]))
                .await
                .unwrap();
        }
    });
    let (bytes, cancelled) = b.run(&mut cluster, async |b| {
        let (mut bytes, mut cancelled) = (vec![], 0);
        while bytes.len() < 16 {
            match b
                .member
                .node
                .task()
                .timeout(Duration::from_micros(3), b.connection.receive())
                .await
            {
                Ok(message) => bytes.push(message.unwrap().buffer[0]),
                Err(_) => cancelled += 1,
            }
        }
        (bytes, cancelled)
    });
    cluster.finish(sent);
    assert_eq!(bytes, (0..16).collect::<std::vec::Vec<u8>>());
    assert!(cancelled > 16, "{cancelled}");
}

#[test]
fn a_cancelled_send_runs_to_its_end_and_frees_its_buffer() {
    let (mut cluster, a, b) = pair(7, &Options::DEFAULT, 2);
    a.run(&mut cluster, async |a| {
        let hasty = a
            .member
            .node
            .task()
            .timeout(Duration::ZERO, a.connection.send(a.buffer(b"one")));
        assert!(hasty.await.is_err());
        assert_eq!(
            used(a.member, "small client buffers"),
            3,
            "the card still has the buffer"
        );
        assert_eq!(*a.connection.send(a.buffer(b"two")).await.unwrap(), *b"two");
    });
    assert_eq!(used(a.member, "small client buffers"), 2);
    b.run(&mut cluster, async |b| {
        for bytes in [b"one", b"two"] {
            assert_eq!(*b.connection.receive().await.unwrap().buffer, *bytes);
        }
    });
}

#[test]
fn a_message_longer_than_its_receive_fails_both_ends() {
    let (mut cluster, a, b) = pair(8, &Options::DEFAULT, 1);
    let failed = a.run(&mut cluster, async |a| {
        a.connection.send(a.buffer(&[1; 257])).await.unwrap_err()
    });
    assert_eq!(
        failed.error,
        Error::Completion(Status::RemoteInvalidRequest)
    );
    assert_eq!(failed.buffer.unwrap().len(), 257);
    let error = b.run(&mut cluster, async |b| {
        b.connection.receive().await.unwrap_err().error
    });
    assert_eq!(error, Error::Completion(Status::LocalLength));
}

#[test]
fn both_ends_can_be_on_one_port() {
    let (mut cluster, [member]) = Cluster::start(9, "", &Limits::DEFAULT);
    let [a, b] = [(); 2].map(|()| End::open(member, &Options::DEFAULT, 1));
    join(&mut cluster, &a, &b);
    a.run(&mut cluster, async |a| {
        a.connection.send(a.buffer(b"to myself")).await.unwrap()
    });
    let message = b.run(&mut cluster, async |b| {
        b.connection.receive().await.unwrap()
    });
    assert_eq!(*message.buffer, *b"to myself");
}

#[test]
fn rping_passes_between_two_nodes() {
    let (mut cluster, [a, b]) = Cluster::start(10, "", &Limits::DEFAULT);
    let client = format!("rping -c -a {} -C 20", address(1));
    assert!(
        cluster
            .try_command(a, &client)
            .unwrap_err()
            .contains("rejected")
    );
    cluster.command(b, "rping -s");
    for size in [23, 4097, 65_535] {
        let output = cluster.command(a, &format!("{client} -S {size}"));
        assert!(
            output.contains(&format!("20 rounds of {size} bytes, all intact")),
            "{output}"
        );
    }
    cluster.run_for(Duration::from_secs(1));
    assert_eq!(
        b.console().matches("rping: served 20 rounds").count(),
        3,
        "{}",
        b.console()
    );
    cluster.shut_down(a);
    cluster.shut_down(b);
}

#[test]
fn rpings_server_gives_up_on_a_client_that_takes_no_message_and_shows_little_text() {
    let (mut cluster, [a, b]) = Cluster::start(11, "", &Limits::DEFAULT);
    cluster.command(b, "rping -s -v");
    let deaf = End::open(a, &Options::DEFAULT, 0);
    let _region = deaf.run(&mut cluster, async |deaf| {
        let region = deaf
            .client
            .register(deaf.buffer(&[b'x'; 60_000]), Access::READ)
            .await
            .unwrap();
        let key = region.key();
        let advert = [
            &key.address.to_be_bytes()[..],
            &key.rkey.0.to_be_bytes(),
            &key.len.to_be_bytes(),
        ];
        deaf.connection
            .connect((address(1), 7174).into(), &[])
            .await
            .unwrap();
        deaf.connection
            .send(deaf.buffer(&advert.concat()))
            .await
            .unwrap();
        region
    });
    cluster.wait(Duration::from_secs(31), || {
        b.console().contains("after 0 rounds: timed out")
    });
    assert!(
        b.console()
            .contains(&format!("data: {}\n", "x".repeat(100)))
    );
    cluster.command(a, &format!("rping -c -a {}", address(1)));
}

#[test]
fn rpings_server_gives_a_peer_no_huge_buffer() {
    let (mut cluster, [a, b]) = Cluster::start(11, "", &Limits::DEFAULT);
    cluster.command(b, "rping -s");
    let greedy = End::open(a, &Options::DEFAULT, 0);
    greedy.run(&mut cluster, async |greedy| {
        let (connection, server) = (&greedy.connection, (address(1), 7174).into());
        connection.connect(server, &[]).await.unwrap();
        // Address and key are 0, and the length comes last.
        let _ = connection
            .send(greedy.buffer(&65_537_u128.to_be_bytes()))
            .await;
    });
    cluster.wait(Duration::from_secs(1), || {
        b.console()
            .contains("after 0 rounds: the peer offers 65537 bytes")
    });
    cluster.command(a, &format!("rping -c -a {} -C 1 -S 65535", address(1)));
}

#[test]
fn a_short_awaited_send_leaves_the_card_nothing_to_fetch() {
    let (mut cluster, a, _b) = pair(12, &Options::DEFAULT, 2);
    let mut fetches = |len: usize| {
        let reads = |cluster: &Cluster| {
            cluster
                .bench
                .world()
                .card(a.member.card())
                .counts()
                .dma_reads
        };
        let before = reads(&cluster);
        a.run(&mut cluster, async move |a| {
            let sent = a.connection.send(a.buffer(&vec![7; len])).await.unwrap();
            assert_eq!(sent.len(), len);
        });
        reads(&cluster) - before
    };
    // The longer one's data and, where only the shorter goes by BlueFlame, its request.
    let kind = Kind::current();
    let more = 1 + u64::from(kind.has_blueflame() && kind.family != ironband_model::Family::Mlx5);
    assert_eq!(fetches(56) + more, fetches(57));
}

ironband_tests::on_cards! {
    all:
    messages_arrive_in_order_with_their_immediates,
    chains_are_gathered_and_scattered,
    reads_writes_and_atomics_reach_a_region,
    a_batch_is_inline_and_signalled_selectively,
    rping_passes_between_two_nodes,
}
