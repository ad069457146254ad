//! The figures, and their forms as tables and as JSON.

use std::fmt::Write;

use serde_json::{Map, Value, json};

/// Each ratio, what it compares with, and the most that it should be.
pub(super) const TARGETS: [(&str, &str, f64); 12] = [
    ("verbs", "rdma-core's mlx4 provider", 0.35),
    (
        "verbs_mlx5",
        "rdma-core's mlx5 provider at its fastest",
        0.6,
    ),
    ("bus", "rdma-core", 1.0),
    ("rpc", "Linux with a C server on librdmacm", 0.15),
    ("udp_echo", "Linux with a C echo server", 0.1),
    ("ping_rtt", "Linux to Linux", 0.4),
    ("tcp_stream", "Linux to Linux", 0.5),
    ("tcp_loss", "Linux to Linux", 3.0),
    ("connect", "cmtime", 0.1),
    ("boot", "Linux", 0.1),
    ("scale", "itself with 100", 1.1),
    ("sm", "OpenSM", 0.5),
];

pub(super) const INSTRUCTIONS: &str = "instructions";

pub(super) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    match values.len() {
        0 => f64::NAN,
        count => values[(count - 1) / 2].midpoint(values[count / 2]),
    }
}

/// One case of a benchmark, with a figure for each run of each side.
pub(super) struct Row {
    pub name: &'static str,
    pub case: String,
    unit: &'static str,
    pub ours: Vec<f64>,
    pub peer: Vec<f64>,
    /// Of our time and of the peer's.
    pub model_share: Option<[f64; 2]>,
    /// It explains another row, and has no part in the benchmark's ratio.
    detail: bool,
}

impl Row {
    pub(super) fn new(
        name: &'static str,
        case: impl Into<String>,
        unit: &'static str,
        ours: Vec<f64>,
        peer: Vec<f64>,
    ) -> Self {
        Self {
            name,
            case: case.into(),
            unit,
            ours,
            peer,
            model_share: None,
            detail: false,
        }
    }

    pub(super) fn detail(self) -> Self {
        Self {
            detail: true,
            ..self
        }
    }

    /// Each of our runs over the peer's that followed it.
    fn ratios(&self) -> impl Iterator<Item = f64> {
        self.ours
            .iter()
            .zip(&self.peer)
            .map(|(ours, peer)| ours / peer)
    }

    pub(super) fn ratio(&self) -> f64 {
        median(self.ratios())
    }

    fn spread(&self) -> [f64; 2] {
        [f64::min, f64::max].map(|pick| self.ratios().fold(f64::NAN, pick))
    }

    fn medians(&self) -> [f64; 2] {
        [&self.ours, &self.peer].map(|runs| median(runs.iter().copied()))
    }
}

pub(super) struct Footprint {
    pub name: String,
    pub kib: f64,
}

#[derive(Default)]
pub(super) struct Report {
    pub rows: Vec<Row>,
    pub memory: Vec<Footprint>,
}

/// A benchmark's worst case.
pub(super) struct Headline<'a> {
    pub row: &'a Row,
    pub peer: &'static str,
    pub target: f64,
}

impl Headline<'_> {
    /// At the three places that are shown.
    pub(super) fn is_met(&self) -> bool {
        (self.row.ratio() * 1000.0).round() / 1000.0 <= self.target
    }
}

impl Report {
    pub(super) fn headlines(&self) -> impl Iterator<Item = Headline<'_>> {
        TARGETS.into_iter().filter_map(|(name, peer, target)| {
            let rows = self
                .rows
                .iter()
                .filter(|row| row.name == name && !row.detail);
            let row = rows.max_by(|a, b| a.ratio().total_cmp(&b.ratio()))?;
            Some(Headline { row, peer, target })
        })
    }

    pub(super) fn json(&self) -> Value {
        let by_name = |value: fn(&Headline<'_>) -> f64| -> Map<_, _> {
            self.headlines()
                .map(|line| (line.row.name.to_owned(), value(&line).into()))
                .collect()
        };
        let cases = self.rows.iter().map(|row| {
            json!({
                "name": row.name, "case": row.case, "unit": row.unit, "detail": row.detail,
                "ours": row.ours, "peer": row.peer, "ratio": row.ratio(), "spread": row.spread(),
                "model_share": row.model_share.map(|[ours, peer]| json!({"ours": ours, "peer": peer})),
            })
        });
        let memory = self
            .memory
            .iter()
            .map(|part| json!({"name": part.name, "kib": part.kib}));
        let slow = self
            .headlines()
            .filter(|line| !line.is_met())
            .map(|line| line.row.name);
        json!({
            "ratios": by_name(|line| line.row.ratio()),
            "targets": by_name(|line| line.target),
            "missed": slow.collect::<Vec<_>>(),
            "cases": cases.collect::<Vec<_>>(),
            "memory": memory.collect::<Vec<_>>(),
        })
    }

    pub(super) fn summary_table(&self) -> String {
        let rows = self.headlines().map(|line| {
            let met = if line.is_met() { "met" } else { "missed" };
            vec![
                format!("`{}`", line.row.name),
                line.peer.to_owned(),
                format!("{:.3}", line.row.ratio()),
                format!("{:.2}, {met}", line.target),
            ]
        });
        table(&["Name", "Peer", "Ratio", "Target"], rows)
    }

    pub(super) fn case_table(&self) -> String {
        let rows = self.rows.iter().map(|row| {
            let ([ours, peer], [least, most]) = (row.medians(), row.spread());
            let shares = row.model_share.map(|shares| {
                shares
                    .map(|share| format!("{:.0}%", 100.0 * share))
                    .join(", ")
            });
            vec![
                if row.detail {
                    String::new()
                } else {
                    format!("`{}`", row.name)
                },
                row.case.clone(),
                figure(ours),
                figure(peer),
                row.unit.to_owned(),
                format!("{:.3}", row.ratio()),
                if row.ours.len() > 1 {
                    format!("{least:.3}–{most:.3}")
                } else {
                    String::new()
                },
                shares.unwrap_or_default(),
            ]
        });
        table(
            &[
                "Name",
                "Case",
                "Ours",
                "Peer",
                "Unit",
                "Ratio",
                "Spread",
                "Model's share",
            ],
            rows,
        )
    }

    pub(super) fn memory_table(&self) -> String {
        let parts = self.memory.iter();
        let rows = parts.map(|part| vec![part.name.clone(), part.kib.to_string()]);
        table(&["Memory", "KiB"], rows)
    }
}

fn figure(value: f64) -> String {
    let decimals = if value < 10.0 {
        2
    } else {
        usize::from(value < 100.0)
    };
    format!("{value:.decimals$}")
}

/// Markdown, with its columns lined up for a terminal. Nothing if there are no rows.
fn table(titles: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut lines: Vec<_> = rows.collect();
    if lines.is_empty() {
        return String::new();
    }
    lines.insert(0, titles.iter().map(|&title| title.to_owned()).collect());
    let width = |column: usize| lines.iter().map(|line| line[column].chars().count()).max();
    let widths: Vec<_> = (0..titles.len()).filter_map(width).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let mut text = String::new();
    for line in lines {
        for (cell, width) in line.iter().zip(&widths) {
            let _ = write!(text, "| {cell:width$} ");
        }
        text += "|\n";
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_is_the_median_of_the_worst_case_and_details_do_not_count() {
        let row = |case, ours| Row::new("tcp_stream", case, "ns", ours, vec![10.0, 20.0, 10.0]);
        let report = Report {
            rows: vec![
                row("a", vec![1.0, 2.0, 9.0]),
                row("b", vec![7.0, 12.0, 2.0]),
                row("c", vec![90.0; 3]).detail(),
            ],
            memory: vec![Footprint {
                name: "kernel".into(),
                kib: 513.0,
            }],
        };
        let json = report.json();
        assert_eq!(json["ratios"], json!({"tcp_stream": 0.6}));
        assert_eq!(json["cases"][1]["spread"], json!([0.2, 0.7]));
        assert_eq!(json["missed"], json!(["tcp_stream"]));
        assert_eq!(json["memory"], json!([{"name": "kernel", "kib": 513.0}]));
    }
}
