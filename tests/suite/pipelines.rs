//! The examples `groupby` and `train`, run as a user runs them.

use std::{env, fs, process::Output};

use crate::harness::{Process, Variant};

/// `None` if the example cannot run here.
fn run(example: &str, ranks: usize, arguments: &[&str]) -> Option<Output> {
    let program = crate::harness::example(example)?;
    if example == "groupby" && !Variant::URING.is_available() {
        return None;
    }
    let mut launcher = Process::default().command(env!("CARGO_BIN_EXE_tagwire"));
    Some(launcher.args(["run", "-n", &ranks.to_string()]).arg(program).args(arguments).output().unwrap())
}

fn group_by(ranks: usize, csv: impl AsRef<[u8]>, options: &[&str]) -> Option<Result<String, String>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, csv).unwrap();
    let Output { status, stdout, stderr } =
        run("groupby", ranks, &[&[file.path().to_str().unwrap(), "--quiet"], options].concat())?;
    Some(if status.success() {
        Ok(String::from_utf8(stdout).unwrap())
    } else {
        Err(String::from_utf8(stderr).unwrap())
    })
}

/// The long note looks like records, and spans whole shares.
fn sales() -> String {
    let note = "Oslo,fake,1000\n".repeat(20);
    format!(
        "city,note,amount\nOslo,5\" disk,1.25\n\"Two\nlines\",\"{note}\",-3\nOslo,\"say \"\"hi\"\"\",0.1\nBern,,\nOslo,,2e1\n"
    )
}

const TOTALS: &str = "key,count,sum,min,max\nBern,0,0,,\nOslo,3,21.35,0.1,20\n\"Two\nlines\",1,-3,-3,-3\n";

#[test]
fn groupby_cuts_a_file_between_records_for_any_number_of_ranks() {
    for ranks in [1, 2, 4, 7] {
        let Some(answer) = group_by(ranks, sales(), &[]) else { return };
        assert_eq!(answer.as_deref(), Ok(TOTALS), "{ranks} ranks");
    }
}

#[test]
fn groupby_reads_files_as_people_save_them() {
    let semicolons = sales().replace(',', ";");
    let forms: [(String, &[&str]); 5] = [
        (format!("\u{feff}{}", sales().replace('\n', "\r\n")), &["--key", "city"]),
        (sales().trim_end().replace(',', "\t"), &[]),
        (format!("\n{}\n,,\n", sales()), &["--value", "Amount"]),
        (format!("sep=;\n{semicolons}"), &[]),
        (semicolons.replace('.', ","), &["--decimal-comma"]),
    ];
    for (csv, options) in forms {
        let Some(answer) = group_by(3, &csv, options) else { return };
        assert_eq!(answer.as_deref(), Ok(TOTALS), "{csv:?}");
    }
}

#[test]
fn groupby_skips_a_title_leaves_out_na_and_reads_thousands() {
    let totals = "key,count,sum,min,max\nBern,1,-2000000,-2000000,-2000000\nOslo,2,1235,0.5,1234.5\n";
    let german = "city;amount\nOslo;1.234,50\nOslo;NA\nOslo;0,5\nBern;-2.000.000\nBern;#N/A\n";
    let english = "city,amount\nOslo,\"1,234.50\"\nOslo,n/a\nOslo,.5\nBern,-2 000 000\n";
    let forms: [(String, &[&str]); 5] = [
        (german.into(), &["--decimal-comma"]),
        (format!("Sales, by city, 2024\n\n{german}"), &["--decimal-comma"]),
        (format!("Sales,\nIn euros,\n,\n{english}"), &[]),
        (format!("Exported,today\n{english}"), &["--value", "amount"]),
        (
            format!("Year,2024\n{}", english.replace('\n', ",x\n").replacen(",x", ",note", 1)),
            &["--key", "city", "--value", "amount"],
        ),
    ];
    for (csv, options) in forms {
        let Some(answer) = group_by(3, &csv, options) else { return };
        assert_eq!(answer.as_deref(), Ok(totals), "{csv:?}");
    }
}

#[test]
fn groupby_does_not_guess_at_a_number_that_has_two_readings() {
    for (cell, options, cause) in [("1.5", &["--decimal-comma"][..], "has a point"), ("1,234", &[], "has a comma")] {
        let Some(answer) = group_by(1, format!("city;amount\nOslo;{cell}\n"), options) else { return };
        assert!(answer.as_ref().is_err_and(|message| message.contains(cause)), "{answer:?}");
    }
}

#[test]
fn groupby_warns_once_of_a_total_row_and_of_values_below_its_precision() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let warnings = |csv: &str| {
        fs::write(&file, csv).unwrap();
        let output = run("groupby", 3, &[file.path().to_str().unwrap(), "--quiet"])?;
        assert!(output.status.success(), "{output:?}");
        Some(String::from_utf8(output.stderr).unwrap())
    };
    let Some(said) = warnings("city,amount\nOslo,1\nBern,1e-9\nOslo,0.0000004\n,1\n") else { return };
    for warning in ["the empty key may be a spreadsheet's row of totals", "2 of the values had to be rounded", "line 3"]
    {
        assert_eq!(said.matches(warning).count(), 1, "{said}");
    }
    assert!(
        warnings("city,amount\nOslo,1\nOSLO,2\n").unwrap().contains("\"OSLO\" and \"Oslo\" are spelt almost alike")
    );
    assert_eq!(warnings("city,amount\nOslo,0.30000000000000004\nBern,123456789.000001\n").unwrap(), "");
}

#[test]
fn groupby_names_the_cause_and_the_line_of_what_it_cannot_read() {
    let with = |row: &[u8]| [sales().as_bytes(), row].concat();
    for (csv, cause) in [
        (with(b"Oslo,,\"1,5\"\n"), "line 28: \"1,5\" in column \"amount\" has a comma"),
        (with(b"\nOslo,,lots\n"), "line 29: \"lots\" in column \"amount\" is not a plain number"),
        (with(b"Oslo,1\n"), "line 28: 2 cells, but the header names 3"),
        (with(b"Z\xfcrich,,1\n"), "line 28: the text is not UTF-8"),
        (with(b"Oslo,\"open,1\nBern,,2\n"), "line 28: a quote is opened and never closed"),
        (b"\xff\xfea\0,\0b\0".into(), "UTF-16"),
        (b"Oslo,1\nBern,2\n".into(), "looks like data"),
        (Vec::new(), "the file is empty"),
    ] {
        let Some(answer) = group_by(3, csv, &[]) else { return };
        assert!(answer.as_ref().is_err_and(|message| message.matches(cause).count() == 1), "{cause}: {answer:?}");
    }
}

#[test]
fn groupby_makes_up_the_same_rows_on_one_rank_and_on_four() {
    let [Some(one), Some(four)] = [1, 4].map(|ranks| run("groupby", ranks, &["--quiet", "--rows", "100000"])) else {
        return;
    };
    assert!(one.status.success() && four.status.success(), "{one:?} {four:?}");
    assert_eq!(one.stdout, four.stdout);
    let counts = str::from_utf8(&one.stdout).unwrap().lines().skip(1).map(|line| line.split(',').nth(1).unwrap());
    assert_eq!(counts.map(|count| count.parse::<u64>().unwrap()).sum::<u64>(), 100_000);
}

#[test]
fn train_lowers_its_loss_alike_with_and_without_overlap() {
    let Some(output) = run("train", 2, &["4"]) else { return };
    let report = str::from_utf8(&output.stdout).unwrap();
    assert!(output.status.success() && report.contains("overlap gained"), "{output:?}");
    let words: Vec<&str> = report.split([' ', ',']).collect();
    let arrow = words.iter().position(|&word| word == "->").unwrap();
    let [first, last] = [arrow - 1, arrow + 1].map(|at| words[at].parse::<f32>().unwrap());
    assert!(last < first / 2.0, "{report}");
}
