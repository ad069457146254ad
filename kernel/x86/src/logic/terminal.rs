//! The text on the screen: the few controls that the console's line editor sends, on a grid.

pub const COLUMNS_MAX: usize = 160;
pub const ROWS_MAX: usize = 64;

const BACKSPACE: u8 = 0x08;
const ESCAPE: u8 = 0x1b;
const TAB_COLUMNS: usize = 8;
const UTF8_FIRST_BYTES: core::ops::RangeFrom<u8> = 0xc0..;

/// A row's characters. 0 is a blank, so that an empty screen takes no room in the kernel's file.
pub type Row = [u8; COLUMNS_MAX];
const BLANK_ROW: Row = [0; COLUMNS_MAX];

#[derive(Clone, Copy)]
enum State {
    Text,
    Escape,
    Sequence { count: usize },
}

pub struct Terminal {
    cells: [Row; ROWS_MAX],
    columns: usize,
    rows: usize,
    /// Equal to `columns` once a row is full: the next character wraps.
    column: usize,
    row: usize,
    state: State,
}

impl Terminal {
    /// A terminal of no size, which ignores what it is given.
    pub const fn new() -> Self {
        Self {
            cells: [BLANK_ROW; ROWS_MAX],
            columns: 0,
            rows: 0,
            column: 0,
            row: 0,
            state: State::Text,
        }
    }

    pub fn resize(&mut self, columns: usize, rows: usize) {
        (self.columns, self.rows) = (columns.min(COLUMNS_MAX), rows.min(ROWS_MAX));
        (self.column, self.row) = (0, 0);
    }

    pub fn row_count(&self) -> usize {
        self.rows
    }

    /// A row as it should look, with an underscore for a cursor that stands on a blank.
    pub fn cells(&self, row: usize) -> impl Iterator<Item = u8> {
        self.cells[row][..self.columns]
            .iter()
            .enumerate()
            .map(move |(column, &cell)| match cell {
                0 if (row, column) == (self.row, self.column) => b'_',
                0 => b' ',
                _ => cell,
            })
    }

    pub fn put(&mut self, byte: u8) {
        if self.columns == 0 || self.rows == 0 {
            return;
        }
        self.state = match (self.state, byte) {
            (_, ESCAPE) => State::Escape,
            (State::Escape, b'[') => State::Sequence { count: 0 },
            (State::Escape, _) => State::Text,
            (State::Sequence { count }, b'0'..=b'9') => State::Sequence {
                count: (count * 10 + usize::from(byte - b'0')).min(COLUMNS_MAX),
            },
            (State::Sequence { .. }, b' '..=b'?') => self.state,
            (State::Sequence { count }, _) => {
                self.command(byte, count.max(1));
                State::Text
            }
            (State::Text, _) => {
                self.text(byte);
                State::Text
            }
        };
    }

    fn command(&mut self, letter: u8, count: usize) {
        match letter {
            b'C' => self.column = (self.column + count).min(self.columns - 1),
            b'D' => self.column = self.column.saturating_sub(count),
            b'K' => self.cells[self.row][self.column..].fill(0),
            _ => {}
        }
    }

    fn text(&mut self, byte: u8) {
        match byte {
            b'\n' => self.new_line(),
            b'\r' => self.column = 0,
            b'\t' => self.command(b'C', TAB_COLUMNS - self.column % TAB_COLUMNS),
            BACKSPACE => self.command(b'D', 1),
            b' '..=b'~' => self.print(byte),
            _ if UTF8_FIRST_BYTES.contains(&byte) => self.print(b'?'),
            _ => {}
        }
    }

    fn print(&mut self, character: u8) {
        if self.column == self.columns {
            self.new_line();
        }
        self.cells[self.row][self.column] = character;
        self.column += 1;
    }

    fn new_line(&mut self) {
        self.column = 0;
        if self.row + 1 < self.rows {
            self.row += 1;
        } else {
            self.cells.copy_within(1..self.rows, 0);
            self.cells[self.row] = BLANK_ROW;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{string::String, vec::Vec};

    fn screen(text: &str) -> Vec<String> {
        let mut terminal = Terminal::new();
        terminal.put(b'x');
        terminal.resize(6, 2);
        text.bytes().for_each(|byte| terminal.put(byte));
        (0..terminal.row_count())
            .map(|row| terminal.cells(row).map(char::from).collect())
            .collect()
    }

    #[test]
    fn long_text_wraps_and_scrolls() {
        assert_eq!(screen("one\nabcdefgh"), ["abcdef", "gh_   "]);
        assert_eq!(screen("abcdef\nx"), ["abcdef", "x_    "]);
    }

    #[test]
    fn line_editing_moves_and_erases() {
        assert_eq!(screen("abcde\x1b[3D\x1b[K\x08X"), ["aX_   ", "      "]);
        assert_eq!(
            screen("abc\r\x1b[99999999999999999999999C!"),
            ["abc  !", "      "]
        );
    }

    #[test]
    fn colours_are_ignored_and_other_scripts_are_marked() {
        assert_eq!(screen("\x1b[1;31m5 \u{b5}s"), ["5 ?s_ ", "      "]);
    }
}
