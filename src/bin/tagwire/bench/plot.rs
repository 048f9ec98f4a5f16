//! Draws time and bandwidth against size, side by side, with one curve for each transport.

use std::path::PathBuf;

use plotters::{coord::Shift, prelude::*};

use super::report::Row;
use crate::Outcome;

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 3] = [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115)];
const FONT: &str = "sans-serif";
/// A coordinate is an exponent times this, since plotters takes chosen ticks only on axes of integers.
const POWER: i32 = 1000;

/// Checks the value of `--plot` now, rather than after all the measuring.
pub fn parse_path(text: &str) -> Result<PathBuf, String> {
    let path = PathBuf::from(text);
    if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("svg")) {
        return Err("the picture is SVG, so the name must end in .svg".into());
    }
    match path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir()) {
        Some(folder) => Err(format!("there is no folder {}", folder.display())),
        None => Ok(path),
    }
}

/// The text of the SVG file. `rows` are of one workload, with those of one transport together.
pub fn draw(rows: &[Row], machine: &str) -> Outcome<String> {
    let first = rows.first().ok_or("there is nothing to plot")?;
    let mut svg = String::new();
    {
        let page = SVGBackend::with_string(&mut svg, (1100, 480)).into_drawing_area();
        page.fill(&WHITE)?;
        let page = page.margin(12, 4, 8, 8).titled(&format!("tagwire {}", first.title()), (FONT, 26))?;
        let page = page.titled(machine, (FONT, 16).into_font().color(&RGBColor(90, 90, 90)))?;
        let (left, right) = page.split_horizontally(542);
        panel(&left, rows, &format!("µs {}", first.workload.unit()), |row| row.times.usec)?;
        panel(&right, rows, first.workload.rate_heading(), Row::rate)?;
        page.present()?;
    }
    Ok(svg)
}

/// Both axes are logarithmic. Size 0 has no place on such an axis, so it stands one step left of size 1.
fn panel(area: &DrawingArea<SVGBackend, Shift>, rows: &[Row], label: &str, value: fn(&Row) -> f64) -> Outcome<()> {
    let workload = rows[0].workload;
    let base: usize = if workload.size_is_bytes() { 2 } else { 10 };
    let place = |exponent: f64| (exponent * f64::from(POWER)).round() as i32;
    let point = |row: &Row| (place((row.size as f64).max(0.5).log(base as f64)), place(value(row).log10()));
    let points_of = |rows: &[Row]| rows.iter().filter(|row| value(row) > 0.0).map(point).collect::<Vec<_>>();
    let (xs, ys): (Vec<_>, Vec<_>) = points_of(rows).into_iter().unzip();
    let (xs, ys) = (powers_around(&xs), powers_around(&ys));
    // Counted from the right, so that the largest size has a label.
    let x_ticks = xs.iter().copied().rev().step_by(xs.len().div_ceil(7)).collect();

    let mut chart = ChartBuilder::on(area).margin(14).x_label_area_size(48).y_label_area_size(72).build_cartesian_2d(
        (xs[0] - POWER / 2..xs[xs.len() - 1] + POWER / 2).with_key_points(x_ticks),
        (ys[0]..ys[ys.len() - 1]).with_key_points(ys.clone()),
    )?;
    chart
        .configure_mesh()
        .bold_line_style(RGBColor(225, 225, 225))
        .label_style((FONT, 16))
        .axis_desc_style((FONT, 18))
        .x_desc(workload.size_heading())
        .y_desc(label)
        .x_label_formatter(&|&x| workload.size_label(u32::try_from(x / POWER).map_or(0, |power| base.pow(power))))
        .y_label_formatter(&|&y| format!("{:.*}", (-y / POWER).max(0) as usize, 10f64.powi(y / POWER)))
        .draw()?;
    for (curve, colour) in rows.chunk_by(|a, b| a.route() == b.route()).zip(COLOURS.into_iter().cycle()) {
        let mut points = points_of(curve);
        points.sort_unstable();
        chart.draw_series(points.iter().map(|&point| Circle::new(point, 3, colour.filled())))?;
        let line = colour.stroke_width(2);
        let series = chart.draw_series([PathElement::new(points, line)])?;
        series.label(curve[0].route()).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], line));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font((FONT, 17)).background_style(WHITE.mix(0.85)).draw()?;
    Ok(())
}

/// The coordinates of at least two powers in a row, which enclose all of `coordinates`.
fn powers_around(coordinates: &[i32]) -> Vec<i32> {
    let lowest = coordinates.iter().min().unwrap_or(&0).div_euclid(POWER);
    let highest = (coordinates.iter().max().unwrap_or(&0) + POWER - 1).div_euclid(POWER);
    (lowest..=highest.max(lowest + 1)).map(|exponent| exponent * POWER).collect()
}
