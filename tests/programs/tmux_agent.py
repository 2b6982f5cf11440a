"""An agent for Harbor that solves the test's task through Terminus's own tmux session, with no model."""

from harbor.agents.base import BaseAgent
from harbor.agents.terminus_2.tmux_session import TmuxSession
from harbor.models.trial.paths import EnvironmentPaths


class TmuxAgent(BaseAgent):
    @staticmethod
    def name():
        return "tmux-agent"

    def version(self):
        return "1"

    async def setup(self, environment):
        pane = EnvironmentPaths.agent_dir / "agent.pane"
        self.session = TmuxSession(self.name(), environment, pane, None, None, user=environment.default_user)
        await self.session.start()

    async def run(self, instruction, environment, context):
        async def type_line(text):
            await self.session.send_keys([text, "Enter"], block=True, max_timeout_sec=300)
            return await self.session.get_incremental_output()

        async def await_screen(text):
            for _ in range(300):
                if text in await self.session.capture_pane():
                    return
                await self.session.send_keys([], min_timeout_sec=1)
            raise AssertionError(await self.session.capture_pane())

        assert "first-2" in await type_line("KEPT=state; echo first-$((1 + 1))")
        await self.session.send_keys(["echo busy-$KEPT; sleep 3600", "Enter"], min_timeout_sec=1)
        await await_screen("busy-state")
        await self.session.send_keys(["C-c"], min_timeout_sec=1)
        assert "after-state" in await type_line("echo after-$KEPT; total numbers.txt > answer.txt")
        assert await self.session.is_session_alive()
