//! `tagwire run` as it is typed into an interactive shell: prompts, the keyboard and job control.

use std::{
    io::{Read, Write},
    process::{Child, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{Process, await_state, have_program, patience};

/// A rank 0 that repeats what it reads. Like all that the tests wait for, "rank got" is not spelt out in a command,
/// since the terminal echoes those.
const READER: &str = r#"sh -c 'while read line; do echo "process=$$" rank "got $line"; done'"#;

/// An interactive bash on a terminal of its own, in which `$T` is the `tagwire` command.
struct Shell {
    script: Child,
    screen: String,
    /// How much of the screen has been waited for.
    seen: usize,
}

impl Shell {
    fn start() -> Option<Shell> {
        have_program("script", "bsdutils").then_some(())?;
        let process = Process::default().env("T", env!("CARGO_BIN_EXE_tagwire"));
        let mut command = process.env("TERM", "dumb").env("HISTFILE", "/dev/null").command("timeout");
        let bash = "exec env 'PS1=ready> ' bash --norc -i";
        command.args([&patience().as_secs().to_string(), "script", "-qec", bash, "/dev/null"]);
        let script = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut shell = Shell { script, screen: String::new(), seen: 0 };
        shell.expect("ready> ");
        Some(shell)
    }

    /// Types `keys`, and waits until `text` appears.
    #[track_caller]
    fn enter(&mut self, keys: &str, text: &str) {
        self.script.stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
        self.expect(text);
    }

    #[track_caller]
    fn expect(&mut self, text: &str) {
        let mut buffer = [0; 4096];
        while !self.screen[self.seen..].contains(text) {
            let len = self.script.stdout.as_mut().unwrap().read(&mut buffer).unwrap();
            assert!(len > 0, "{text:?} never appeared:\n{}", self.screen);
            self.screen += &String::from_utf8_lossy(&buffer[..len]);
        }
        self.seen += self.screen[self.seen..].find(text).unwrap() + text.len();
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = kill_process(Pid::from_child(&self.script), Signal::TERM);
        }
        let _ = self.script.stdin.as_mut().unwrap().write_all(b"exit\n");
        let _ = self.script.wait();
    }
}

#[test]
fn background_job_that_reads_the_terminal_stops_until_it_is_brought_forward() {
    for wrapper in ["", "timeout 1000"] {
        let Some(mut shell) = Shell::start() else { return };
        shell.enter(&format!("$T run -n 2 {wrapper} {READER} & wait %%; jobs\n"), "Stopped");
        shell.expect("ready> ");
        shell.enter("echo shell $((6 * 7))\n", "shell 42");
        shell.enter("fg\n", "$T run");
        shell.enter("one\n", "rank got one");

        // The same after Ctrl-Z and `bg`.
        let reader = shell.screen.rsplit_once("process=").unwrap().1.split(' ').next().unwrap().to_owned();
        shell.enter("\x1a", "Stopped");
        // Below a wrapper, the reader may stop a moment after the job does, as it would without the launcher.
        await_state(&reader, "T");
        shell.enter("bg; wait %%; jobs\n", "Stopped");
        shell.expect("ready> ");
        shell.enter("echo shell $((6 * 8))\n", "shell 48");
        shell.enter("fg\n", "$T run");
        shell.enter("two\n", "rank got two");
        shell.enter("\x04", "ready> ");
        shell.enter("echo status $?\n", "status 0");
    }
}

#[test]
fn background_job_that_does_not_read_runs_to_its_end() {
    let Some(mut shell) = Shell::start() else { return };
    shell.enter("$T run -n 2 sh -c 'echo rank $TAGWIRE_RANK' & wait $!; echo status $?\n", "status 0");
    assert!(shell.screen.contains("rank 0") && shell.screen.contains("rank 1"), "{}", shell.screen);
}

#[test]
fn ctrl_c_reaches_each_rank_once_after_rank_0_has_taken_the_terminal() {
    let Some(mut shell) = Shell::start() else { return };
    let rank = r#"trap "n=\$((n + 1))" INT; read a && echo rank "got $a"; until [ $n ]; do sleep 0.1; done; sleep 0.5; echo had $n"#;
    shell.enter(&format!("$T run -n 1 sh -c '{rank}'\none\n"), "rank got one");
    shell.enter("\x03", "had 1");
    shell.expect("ready> ");
    shell.enter("$T run -n 2 sh -c 'read a && echo rank \"got $a\"; exec sleep 1000'\ntwo\n", "rank got two");
    shell.enter("\x03", "ready> ");
    shell.enter("echo status $?\n", "status 130");
}

#[test]
fn job_starts_although_rank_0_reads_the_terminal_at_once() {
    let Some(mut shell) = Shell::start() else { return };
    shell.enter("$T run -n 64 sh -c 'read a && echo rank \"got $a\"; true'\none\n", "rank got one");
}

#[test]
fn script_gets_the_terminal_back_from_the_job() {
    let Some(mut shell) = Shell::start() else { return };
    shell.enter("sh -c '$T run -n 1 sed \"s/^/rank got /;q\"; read a; echo script \"got $a\"'\none\n", "rank got one");
    shell.enter("two\n", "script got two");
}

#[test]
fn ranks_write_to_a_terminal_if_the_launcher_does_and_their_prompts_show() {
    let Some(mut shell) = Shell::start() else { return };
    let rank = r#"test -t 1 && test -t 2 && [ $TAGWIRE_RANK = 0 ] || exit 0; printf "How %s? " many; read a </dev/tty; echo rank "got $a""#;
    for options in ["-n 1", "-n 3 --label"] {
        shell.enter(&format!("$T run {options} sh -c '{rank}'\n"), "How many? ");
        shell.enter("7\n", "rank got 7");
        shell.expect("ready> ");
    }
}
