//! Makes the shell that clients ask for work in any image.
//!
//! E2B's clients run everything as `/bin/bash -l`. Some images have no bash, and get the static one from
//! the initramfs. Many have an `/etc/profile` that resets `PATH` and so hides what the image installed. For
//! those, bash is told to skip its profiles, and is made to run `login.bash`, which reads them in its place.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::process::Command;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Shell {
    spare_bin: String,
    login_script: String,
}

impl Shell {
    pub fn install(own_dir: &Path) -> io::Result<Self> {
        let own_dir = own_dir.display();
        let shell =
            Self { spare_bin: format!("{own_dir}/bin"), login_script: format!("{own_dir}/login.bash") };
        std::fs::write(&shell.login_script, include_str!("login.bash"))?;
        Ok(shell)
    }

    pub fn image_has_none() -> bool {
        !Path::new("/bin/sh").exists()
    }

    pub fn command(&self, program: &str, args: &[String], mut env: BTreeMap<String, String>) -> Command {
        let mut command = match program {
            "/bin/bash" | "/bin/sh" if !Path::new(program).exists() => {
                Command::new(program.replacen("/bin", &self.spare_bin, 1))
            }
            _ => Command::new(program),
        };
        let path = env.entry("PATH".into()).or_insert_with(|| DEFAULT_PATH.into());
        if Self::image_has_none() {
            *path = format!("{path}:{}", self.spare_bin);
        }
        if program == "/bin/bash" && path != DEFAULT_PATH {
            // Each is the one variable through which that kind of shell can be made to run a file.
            let hook = match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
                ["-l", "-c", ..] => Some(("BASH_ENV", self.login_script.clone())),
                ["-i", "-l"] => Some(("PROMPT_COMMAND", format!(". {}", self.login_script))),
                _ => None,
            };
            if let Some((name, value)) = hook {
                command.arg("--noprofile");
                let displaced = env.insert(name.into(), value);
                env.extend(displaced.map(|value| ("AENV_DISPLACED".into(), value)));
            }
        }
        command.args(args).env_clear().envs(env);
        command
    }
}
