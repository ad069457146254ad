//! A bad lab file gets its line and cause before anything boots.

use crate::support::Folder;

/// Five lines.
const NODES: &str = "version = 1\n[nodes.fw]\nkind = 'firmware'\n[nodes.host]\nkind = 'linux'\n";

fn refused(text: &str, line: usize, cause: &str) {
    let run = Folder::with("lab.toml", text).x("lab lab.toml").exits(2);
    run.complains(&format!("lab.toml, line {line}: "))
        .complains(cause);
}

#[test]
fn a_bad_head_is_refused() {
    refused("", 1, "version");
    refused("version = 1\n", 1, "nodes");
    refused("\nversion = 2\n", 2, "version 2");
    refused("version = 1\nsm = 'opensm'\n", 2, "builtin");
    refused("version = 1\nsm = none\n", 2, "quote");
    refused("version\u{a0}= 1\n", 1, "no-break space");
    refused("version = 1\ntopology = 'absent.txt'\n", 2, "absent.txt");
}

#[test]
fn a_bad_node_is_refused() {
    let cases = [
        ("kind = 'bsd'", 7, "bsd"),
        ("kind = 'linux'\nmemroy = 1", 8, "memroy"),
        ("kind = 'linux'\nmemory = 1", 8, "MiB"),
        ("kind = 'linux'\nports = [3]", 8, "ports"),
        (
            "kind = 'linux'\nconfig = ['mode=connected']",
            8,
            "config is only for",
        ),
        ("kind = 'linux'\npackages = ['--purge']", 8, "--purge"),
        ("kind = 'linux'\nprograms = ['absent.c']", 8, "absent.c"),
        (
            "kind = 'linux'\nfiles = { 'bin/a' = 'lab.toml' }",
            8,
            "starts with /",
        ),
        ("kind = 'linux'\nadapter = 'nobody'", 8, "nobody"),
        (
            "kind = 'firmware'\nconfig = [\n'ip=dhcp',\n'mode=fast']",
            10,
            "fast",
        ),
        ("kind = 'firmware'\nkernel = 'lab.toml'", 8, "not an ELF"),
        ("kind = 'firmware'\nimage = 'absent.img'", 8, "absent.img"),
        ("kind = 'firmware'\nboot = 'coreboot'", 8, "uefi"),
    ];
    for (keys, line, cause) in cases {
        refused(&format!("{NODES}[nodes.third]\n{keys}\n"), line, cause);
    }
    refused(
        &format!("{NODES}[nodes.fabric]\nkind = 'ipxe'\n"),
        6,
        "name",
    );
}

#[test]
fn a_bad_step_is_refused() {
    let cases = [
        ("on = 'hots'\nrun = 'true'", 7, "fw, host"),
        ("on = 'host'", 6, "needs run"),
        ("on = 'host'\nrun = 'true'\ntimeout = '5'", 9, "a number"),
        (
            "on = 'host'\nrun = 'true'\nexpect = '('",
            9,
            "regular expression",
        ),
        ("on = 'host'\nrun = 'true'\ntimeout = -1", 9, "seconds"),
        ("on = 'host'\nrun = 'true'\nsame_as = 'idle'", 9, "idle"),
        ("on = 'fw'\nrun = 'pign 192.0.2.2'", 8, "ping"),
        ("on = 'fabric'\nrun = 'explode fw'", 8, "power-cycle NODE"),
        ("on = 'fabric'\nrun = 'fatal nobody'", 8, "nobody"),
        ("on = 'fabric'\nrun = 'drop 200'", 8, "percentage"),
        ("on = 'fabric'\nrun = 'drop-next fw syn'", 8, "rtu"),
        ("on = 'fabric'\nrun = 'sleep inf'", 8, "seconds"),
    ];
    for (keys, line, cause) in cases {
        refused(&format!("{NODES}[[steps]]\n{keys}\n"), line, cause);
    }
}

#[test]
fn a_shell_on_no_node_is_refused() {
    Folder::with("a", NODES)
        .x("lab a --shell nobody")
        .exits(2)
        .complains("nobody");
}

#[test]
fn files_from_windows_are_read() {
    let text = format!("\u{feff}{}", NODES.replace('\n', "\r\n"));
    let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    Folder::with("a", text).x("lab a --check").exits(0);
    Folder::with("a", wide).x("lab a --check").exits(0);
}

#[test]
fn the_first_example_in_the_manual_is_valid() {
    let manual = include_str!("../../../../docs/labs.md");
    let example = manual
        .split("```")
        .nth(1)
        .unwrap()
        .strip_prefix("toml")
        .unwrap();
    Folder::with("a", example).x("lab a --check").exits(0);
}
