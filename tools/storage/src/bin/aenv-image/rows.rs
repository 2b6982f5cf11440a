//! Printing a table as its rows arrive, since there may be millions.

use std::io::{self, BufWriter, IsTerminal, Stdout, Write};

use serde::Serialize;

/// On a terminal, columns are as wide as this many rows need.
const MEASURED_ROWS: usize = 500;

pub struct Rows {
    out: BufWriter<Stdout>,
    form: Form,
    count: u64,
}

enum Form {
    /// The items of an array, whose brackets are the caller's.
    Json,
    Tabs,
    Aligned {
        waiting: Vec<Vec<String>>,
        widths: Vec<usize>,
    },
}

impl Rows {
    pub fn new(heading: &[&str], json: bool) -> Self {
        let form = match (json, io::stdout().is_terminal()) {
            (true, _) => Form::Json,
            (false, false) => Form::Tabs,
            (false, true) => Form::Aligned {
                waiting: vec![heading.iter().map(|&title| title.into()).collect()],
                widths: vec![0; heading.len()],
            },
        };
        Self { out: BufWriter::new(io::stdout()), form, count: 0 }
    }

    /// Text that goes before or after the rows, if they are JSON.
    pub fn punctuate(&mut self, text: &str) -> io::Result<()> {
        if let Form::Json = self.form { self.out.write_all(text.as_bytes()) } else { Ok(()) }
    }

    pub fn add(&mut self, item: &impl Serialize, cells: Vec<String>) -> io::Result<()> {
        self.count += 1;
        match &mut self.form {
            Form::Json => {
                write!(
                    self.out,
                    "{}\n  {}",
                    if self.count > 1 { "," } else { "" },
                    serde_json::to_string(item)?
                )
            }
            Form::Tabs => writeln!(self.out, "{}", cells.join("\t")),
            Form::Aligned { waiting, .. } => {
                waiting.push(cells);
                if waiting.len() >= MEASURED_ROWS { self.flush() } else { Ok(()) }
            }
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if let Form::Aligned { waiting, widths } = &mut self.form {
            for row in waiting.iter() {
                widths.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.len().max(*width));
            }
            for row in waiting.drain(..) {
                let cells: Vec<_> =
                    row.iter().zip(&*widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
                writeln!(self.out, "{}", cells.join("  ").trim_end())?;
            }
        }
        self.out.flush()
    }
}

/// A reader that has what it wanted, as `head` does, is no failure.
pub fn unless_closed(outcome: anyhow::Result<()>) -> anyhow::Result<()> {
    match outcome {
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}
